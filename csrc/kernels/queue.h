// How everything outside csrc/kernels and csrc/cuda touches data, wherever that data is.
#pragma once

#include <memory>

#include "kernels/kernels.h"

namespace shoal {

// Where a call's buffers live, and on a GPU, the CUstream that orders the work on them.
struct Device {
  static constexpr int kHost = -1;

  bool is_host() const { return index == kHost; }

  int index = kHost;
  void* stream = nullptr;
};

// Kernel calls on one device, from one thread. The host runs each at once. A GPU joins a run of
// like calls into one launch, so no call may depend on another since the last flush().
class Queue {
 public:
  // Throws if the device cannot be used.
  static std::unique_ptr<Queue> open(const Device& device);

  virtual ~Queue() = default;

  virtual void reduce(DType type, ReduceOp op, const Reduction& task) = 0;
  // result = a x + b y. The result may be x or y.
  virtual void blend(DType type, void* result, double a, const void* x, double b, const void* y,
                     size_t count) = 0;
  virtual void dot(DType type, double* result, const void* x, const void* y, size_t count) = 0;
  virtual void cast(DType to, void* result, DType from, const void* x, size_t count) = 0;
  virtual void copy(void* result, const void* x, size_t bytes) = 0;
  virtual void clear(void* result, size_t bytes) = 0;

  // Hands the calls so far to the stream. Any that are not flushed may never run.
  virtual void flush() = 0;
  // Also waits until the stream has run them.
  virtual void finish() = 0;
};

}  // namespace shoal
