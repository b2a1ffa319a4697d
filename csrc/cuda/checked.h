// For the files that call CUDA's runtime.
#pragma once

#include <cuda_runtime.h>

#include "cuda/runtime.h"

namespace shoal::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or else the next launch would report it again
  throw Error(concat("CUDA cannot ", doing, ": ", cudaGetErrorString(status)));
}

inline cudaStream_t stream_of(const Device& device) {
  return static_cast<cudaStream_t>(device.stream);
}

}  // namespace shoal::cuda
