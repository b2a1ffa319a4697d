#include "cuda/checked.h"
#include "kernels/elements.h"

namespace shoal::cuda {
namespace {

// Linking to the driver would keep the library from loading where there is none.
template <class Function>
Function* from_driver(const char* name) {
  void* address;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault), "find a GPU");
  return reinterpret_cast<Function*>(address);
}

struct Contexts {
  decltype(cuCtxGetCurrent)* get = from_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set = from_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

}  // namespace

Using::Using(const Device& device) {
  contexts().get(&earlier_);
  check(cudaSetDevice(device.index), "use the GPU");
}

Using::~Using() {
  if (earlier_) contexts().set(earlier_);
}

std::string build() {
  return concat("CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10, " for ",
                SHOAL_CUDA_ARCHITECTURES);
}

std::vector<std::string> device_names() {
  int count;
  check(cudaGetDeviceCount(&count), "find a GPU");
  std::vector<std::string> names;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, index), "describe a GPU");
    names.push_back(properties.name);
  }
  return names;
}

void copy_with(const Device& device, void* result, const void* x, size_t bytes) {
  const Using current(device);
  check(cudaMemcpyAsync(result, x, bytes, cudaMemcpyDefault, stream_of(device)), "copy");
  check(cudaStreamSynchronize(stream_of(device)), "copy");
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
