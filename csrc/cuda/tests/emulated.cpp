// runtime.h without a GPU: the CPU plays every thread of every block in turn, "device" memory is
// the host's, and the workers that share it are threads.
#include <functional>

#include "cuda/batching.h"
#include "cuda/runtime.h"

namespace shoal::cuda {
namespace {

double block_sum(const std::function<double(unsigned)>& value) {
  double values[kThreads];
  for (unsigned thread = 0; thread < kThreads; ++thread) values[thread] = value(thread);
  return Dot::pairwise(values, kThreads);
}

struct Emulator {
  explicit Emulator(const Device&) {}

  template <class Work>
  void elementwise(const Launch& launch) {
    // Of billions of elements, only the last block's: the rest would take minutes.
    const unsigned first = launch.counts[0] >> 32 ? launch.blocks() - 1 : 0;
    for (unsigned block = first; block < launch.blocks(); ++block) {
      for (unsigned thread = 0; thread < kThreads; ++thread) Work::run(launch, block, thread);
    }
  }

  template <class Work>
  void dot(const Launch& launch) {
    std::vector<double> sums(launch.blocks());
    for (unsigned block = 0; block < launch.blocks(); ++block) {
      sums[block] = block_sum([&](unsigned thread) { return Work::run(launch, block, thread); });
    }
    for (unsigned task = 0; task < launch.tasks; ++task) {
      *static_cast<double*>(launch.pointers[task * launch.recipe.pointers]) = block_sum(
          [&](unsigned thread) { return sum_of_blocks(launch, sums.data(), task, thread); });
    }
  }

  void wait() {}
};

}  // namespace

std::string build() { return "emulated"; }

std::vector<std::string> device_names() { return {"emulated"}; }

Memory allocate_on(const Device&, size_t bytes) { return allocate({}, bytes); }

void copy_with(const Device&, void* result, const void* x, size_t bytes) {
  transfer({}, result, x, bytes);
}

std::unique_ptr<Queue> open_queue(const Device& device) {
  return std::make_unique<BatchingQueue<Emulator>>(device);
}

Handle share(const Memory& memory) {
  return bit_cast<Handle>(std::array<std::byte*, sizeof(Handle) / sizeof(void*)>{memory.get()});
}

Memory open(const Device&, const Handle& handle) {
  return {bit_cast<std::byte*>(handle), [](std::byte*) {}};
}

}  // namespace shoal::cuda
