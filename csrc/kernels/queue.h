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

// Memory on a device, which is released with its last copy. It starts on a cache line.
using Memory = std::shared_ptr<std::byte>;
Memory allocate(const Device& device, size_t bytes);

// Copies between the host and a device after the stream's earlier work, and waits for that.
void transfer(const Device& device, void* result, const void* x, size_t bytes);

// Kernel calls on one device, from one thread. The host runs each at once. A GPU joins a run of
// calls to one kernel into one launch, so flush() must come between two such calls if one depends
// on the other.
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
  // A copy that would leave the cache before anything reads it.
  virtual void stream(void* result, const void* x, size_t bytes) { copy(result, x, bytes); }
  virtual void clear(void* result, size_t bytes) = 0;

  // Hands the calls so far to the stream. Any that are not flushed may never run.
  virtual void flush() = 0;
  // Also waits until the stream has run them.
  virtual void finish() = 0;
};

}  // namespace shoal
