#include "kernels/queue.h"

#include <cstring>

#include "cuda/runtime.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace shoal {
namespace {

class HostQueue final : public Queue {
 public:
  void reduce(DType type, ReduceOp op, const Reduction& task) override {
    kernels_.reducer(type, op).run(task);
  }

  void blend(DType type, void* result, double a, const void* x, double b, const void* y,
             size_t count) override {
    kernels_.blenders[numeric_index(type)](result, a, x, b, y, count);
  }

  void dot(DType type, double* result, const void* x, const void* y, size_t count) override {
    *result = kernels_.dots[floating_index(type)](x, y, count);
  }

  void cast(DType to, void* result, DType from, const void* x, size_t count) override {
    kernels_.casts[floating_index(to)][floating_index(from)](result, x, count);
  }

  void copy(void* result, const void* x, size_t bytes) override {
    if (bytes > 0 && result != x) kernels_.copy(result, x, bytes);
  }

#if defined(__x86_64__)
  // Stores of whole lines that pass the cache by, and so do not read what they overwrite.
  void stream(void* result, const void* x, size_t bytes) override {
    constexpr size_t kLine = 64;
    const size_t head = -reinterpret_cast<uintptr_t>(result) % kLine;
    if (result == x || bytes < head + kLine) return copy(result, x, bytes);
    const size_t end = bytes - (bytes - head) % kLine;
    auto* const to = static_cast<char*>(result);
    const auto* const from = static_cast<const char*>(x);
    copy(to, from, head);
    for (size_t at = head; at < end; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
    _mm_sfence();
    copy(to + end, from + end, bytes - end);
  }
#endif

  void clear(void* result, size_t bytes) override {
    if (bytes > 0) std::memset(result, 0, bytes);
  }

  void flush() override {}
  void finish() override {}

 private:
  const Kernels& kernels_ = kernels();
  const KeepSubnormals keep_;
};

}  // namespace

Memory allocate(const Device& device, size_t bytes) {
  if (!device.is_host()) return cuda::allocate_on(device, bytes);
  constexpr std::align_val_t kLine{64};
  return {static_cast<std::byte*>(operator new(bytes, kLine)),
          [](void* data) { operator delete(data, kLine); }};
}

void transfer(const Device& device, void* result, const void* x, size_t bytes) {
  if (bytes == 0) return;  // an empty buffer may be null
  if (!device.is_host()) return cuda::copy_with(device, result, x, bytes);
  std::memcpy(result, x, bytes);
}

std::unique_ptr<Queue> Queue::open(const Device& device) {
  if (device.is_host()) return std::make_unique<HostQueue>();
  return cuda::open_queue(device);
}

}  // namespace shoal
