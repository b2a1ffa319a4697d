// For the files that call CUDA's runtime.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "cuda/runtime.h"

namespace shoal::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or else the next launch would report it again
  throw Error(concat("CUDA cannot ", doing, ": ", cudaGetErrorString(status)));
}

// Makes a device current, and then gives the thread its earlier context back. Going back by
// cudaSetDevice would start a context on device 0 for a thread that had none.
class Using {
 public:
  explicit Using(const Device& device);
  ~Using();
  Using(const Using&) = delete;
  Using& operator=(const Using&) = delete;

 private:
  CUcontext earlier_ = nullptr;
};

inline cudaStream_t stream_of(const Device& device) {
  return static_cast<cudaStream_t>(device.stream);
}

}  // namespace shoal::cuda
