// The argument of every CUDA kernel: a list of tasks that differ only in their buffers.
#pragma once

#include "kernels/elements.h"

namespace shoal::cuda {

inline constexpr unsigned kThreads = 256;  // in a block

// The numbers that a launch's tasks share.
struct Recipe {
  static constexpr unsigned kMaxOperands = 64;

  unsigned pointers = 0;  // of each task: its results, then its operands
  bool finish = false;
  uint64_t partial = 0;  // a bit for each operand
  double total_weight = 0;
  double weights[kMaxOperands] = {};  // or a blend's coefficients
};

// One block's share of a launch.
struct Task {
  void* const* pointers;
  size_t count;
  size_t block;  // counted from the task's first
};

// It travels as the kernel's parameter, so a launch needs no copy to the device and no allocation.
struct Launch {
  static constexpr unsigned kMaxTasks = 192, kMaxPointers = 4 * kMaxTasks;
  static constexpr size_t kMaxBlocks = (size_t{1} << 31) - 1;

  SHOAL_ELEMENT unsigned blocks() const { return first_blocks[tasks]; }

  SHOAL_ELEMENT Task task_of(unsigned block) const {
    unsigned low = 0;
    for (unsigned high = tasks; high - low > 1;) {
      const unsigned middle = (low + high) / 2;
      if (first_blocks[middle] <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return {pointers + low * recipe.pointers, counts[low], block - first_blocks[low]};
  }

  Recipe recipe;
  unsigned tasks = 0;
  unsigned first_blocks[kMaxTasks + 1];
  size_t counts[kMaxTasks];
  void* pointers[kMaxPointers];
};

}  // namespace shoal::cuda
