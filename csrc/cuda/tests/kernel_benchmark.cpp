// Prints each kernel's bandwidth beside that of CUDA's own copy, counting bytes read and written.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <random>

#include "cuda/runtime.h"

namespace shoal::cuda {
namespace {

constexpr Device kGpu = {0, nullptr};
constexpr size_t kBytes = size_t{1} << 30;  // of each buffer, far beyond the GPU's cache
constexpr size_t kBuffers = 9;

double median_seconds(const std::function<void()>& body) {
  std::vector<double> times;
  for (int i = 0; i < 21; ++i) {
    const auto start = std::chrono::steady_clock::now();
    body();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void run() {
  const auto queue = Queue::open(kGpu);
  std::vector<Memory> buffers;
  for (size_t i = 0; i < kBuffers; ++i) buffers.push_back(allocate(kGpu, kBytes + 16));
  std::byte *const out = buffers[0].get(), *const x = buffers[1].get(), *const y = buffers[2].get();

  const auto fill = [&](DType type) {
    std::vector<float> values(1 << 22);
    std::mt19937 random;
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(random);
    transfer(kGpu, out, values.data(), values.size() * sizeof(float));
    for (size_t i = 1; i < kBuffers; ++i) {
      for (size_t at = 0; at < kBytes; at += values.size() * size_of(type)) {
        queue->cast(type, buffers[i].get() + at, DType::kFloat32, out, values.size());
      }
    }
    queue->finish();
  };
  const auto report = [&](const std::string& what, double passes,
                          const std::function<void()>& add) {
    const double copy = 2 * kBytes / median_seconds([&] { transfer(kGpu, out, x, kBytes); });
    const double own = passes * kBytes / median_seconds([&] { add(), queue->finish(); });
    std::printf("| %s | %.0f | %.0f | %.0f%% |\n", what.c_str(), own / 1e9, copy / 1e9,
                100 * own / copy);
  };

  std::printf("%s\n\n| Kernel | GB/s | Copy, GB/s | Share |\n|---|---|---|---|\n",
              device_names()[0].c_str());
  for (const DType type : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    fill(type);
    const size_t size = size_of(type), count = kBytes / size;
    const auto reduce = [&](ReduceOp op, size_t inputs, size_t skip) {
      std::vector<Operand> operands;
      for (size_t k = 1; k <= inputs; ++k) operands.push_back({buffers[k].get() + skip, false, 3});
      report(concat(name(op), " of ", inputs, ", ", name(type), skip ? ", unaligned" : ""),
             inputs + 1, [&] {
               queue->reduce(type, op, {operands.data(), inputs, {out}, count, true, 3.0 * inputs});
             });
    };
    reduce(ReduceOp::kSum, 2, 0);
    for (const size_t inputs : {2, 8}) reduce(ReduceOp::kMean, inputs, 0);
    reduce(ReduceOp::kMean, 2, size);
    report(concat("blend, ", name(type)), 3, [&] { queue->blend(type, x, 0.9, x, 0.1, y, count); });
    auto* const sum = reinterpret_cast<double*>(out);
    report(concat("dot, ", name(type)), 2, [&] { queue->dot(type, sum, x, y, count); });
    report(concat("norm, ", name(type)), 1, [&] { queue->dot(type, sum, x, x, count); });
    if (size != 2) continue;
    const Operand hop[] = {{x, true, 1}, {y, false, 1}};  // as in the middle of a ring
    report(concat("partial sum, ", name(type)), 2.5,
           [&] { queue->reduce(type, ReduceOp::kSum, {hop, 2, {out}, count / 2, false, 0}); });
    report(concat("cast from ", name(type)), 1.5,
           [&] { queue->cast(DType::kFloat32, out, type, x, count / 2); });
    report(concat("cast to ", name(type)), 1.5,
           [&] { queue->cast(type, out, DType::kFloat32, x, count / 2); });
  }
}

}  // namespace
}  // namespace shoal::cuda

int main() try { shoal::cuda::run(); } catch (const shoal::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
