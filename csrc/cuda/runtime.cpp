#include "cuda/checked.h"
#include "kernels/elements.h"

namespace shoal::cuda {

std::string build() {
  return concat("CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, " for ",
                SHOAL_CUDA_ARCHITECTURES);
}

Memory allocate_on(const Device& device, size_t bytes) {
  const Using current(device);
  void* data;
  check(cudaMalloc(&data, bytes), concat("allocate ", bytes >> 20, " MB for Shoal").c_str());
  return {static_cast<std::byte*>(data), cudaFree};
}

Handle share(const Memory& memory) {
  static_assert(sizeof(Handle) == sizeof(cudaIpcMemHandle_t));
  cudaIpcMemHandle_t handle;
  check(cudaIpcGetMemHandle(&handle, memory.get()), "share memory with other workers");
  return elements::bit_cast<Handle>(handle);
}

Memory open(const Device& device, const Handle& handle) {
  const Using current(device);
  void* data;
  check(cudaIpcOpenMemHandle(&data, elements::bit_cast<cudaIpcMemHandle_t>(handle),
                             cudaIpcMemLazyEnablePeerAccess),
        "open another worker's memory");
  return {static_cast<std::byte*>(data), cudaIpcCloseMemHandle};
}

}  // namespace shoal::cuda
