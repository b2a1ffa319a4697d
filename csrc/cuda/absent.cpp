// The rest of runtime.h in a build without CUDA, where the CPU's kernels work on copies.
#include "cuda/runtime.h"
#include "kernels/mirror.h"

namespace shoal::cuda {
namespace {

[[noreturn]] void refuse() {
  throw Error("Shoal was built without CUDA: install it again with nvcc on the PATH");
}

class MirroringQueue final : public Queue {
 public:
  explicit MirroringQueue(const Device& device) : device_(device) {}

  void blend(DType type, void* result, double a, const void* x, double b, const void* y,
             size_t count) override {
    const size_t bytes = count * size_of(type);
    mirror_.run(device_, [&] {
      host_->blend(type, mirror_.write(result, bytes), a, mirror_.read(x, bytes), b,
                   mirror_.read(y, bytes), count);
    });
  }

  void dot(DType type, double* result, const void* x, const void* y, size_t count) override {
    const size_t bytes = count * size_of(type);
    mirror_.run(device_, [&] {
      host_->dot(type, static_cast<double*>(mirror_.write(result, sizeof *result)),
                 mirror_.read(x, bytes), mirror_.read(y, bytes), count);
    });
  }

  void cast(DType to, void* result, DType from, const void* x, size_t count) override {
    mirror_.run(device_, [&] {
      host_->cast(to, mirror_.write(result, count * size_of(to)), from,
                  mirror_.read(x, count * size_of(from)), count);
    });
  }

  void copy(void* result, const void* x, size_t bytes) override {
    copy_with(device_, result, x, bytes);
  }

  // Only collectives use these two, and they are mirrored as a whole.
  void reduce(DType, ReduceOp, const Reduction&) override { refuse(); }
  void clear(void*, size_t) override { refuse(); }

  void flush() override {}
  void finish() override {}

 private:
  const Device device_;
  const std::unique_ptr<Queue> host_ = Queue::open({});
  Mirror mirror_;
};

}  // namespace

std::string build() { return ""; }

std::unique_ptr<Queue> open_queue(const Device& device) {
  return std::make_unique<MirroringQueue>(device);
}

Memory allocate_on(const Device&, size_t) { refuse(); }
Handle share(const Memory&) { refuse(); }
Memory open(const Device&, const Handle&) { refuse(); }

}  // namespace shoal::cuda
