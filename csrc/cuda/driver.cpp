// What a build without CUDA can do with NVIDIA's driver alone: name the GPUs, and copy.
#include <dlfcn.h>

#include "cuda/runtime.h"

namespace shoal::cuda {
namespace {

// The types are those of cuda.h: a CUresult and a CUdevice are ints, and the rest are pointers.
struct Driver {
  Driver() : handle(dlopen("libcuda.so.1", RTLD_NOW)) {
    if (!handle) throw Error(concat("there is no NVIDIA driver: ", dlerror()));
    check(find<int(unsigned)>("cuInit")(0), "find a GPU");
  }

  template <class Function>
  Function* find(const char* name) const {
    void* const address = dlsym(handle, name);
    if (!address) throw Error(concat("cannot use the NVIDIA driver: ", dlerror()));
    return reinterpret_cast<Function*>(address);
  }

  void check(int status, const char* doing) const {
    if (status == 0) return;
    const char* text = nullptr;
    find<int(int, const char**)>("cuGetErrorString")(status, &text);
    throw Error(concat("CUDA cannot ", doing, ": ", text ? text : concat("error ", status)));
  }

  template <class... Arguments>
  void call(const char* doing, const char* name, Arguments... arguments) const {
    check(find<int(Arguments...)>(name)(arguments...), doing);
  }

  int device(int index) const {
    int found;
    call("use the GPU", "cuDeviceGet", &found, index);
    return found;
  }

  void* const handle;
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

// Makes a device's primary context current, which is where TensorFlow, PyTorch, CuPy and JAX work.
class Using {
 public:
  explicit Using(const Device& device) : device_(driver().device(device.index)) {
    void* context;
    driver().call("use the GPU", "cuDevicePrimaryCtxRetain", &context, device_);
    driver().call("use the GPU", "cuCtxPushCurrent_v2", context);
  }

  ~Using() {
    void* context;
    pop_(&context);
    release_(device_);
  }

  Using(const Using&) = delete;
  Using& operator=(const Using&) = delete;

 private:
  const int device_;
  int (*const pop_)(void**) = driver().find<int(void**)>("cuCtxPopCurrent_v2");
  int (*const release_)(int) = driver().find<int(int)>("cuDevicePrimaryCtxRelease_v2");
};

}  // namespace

std::vector<std::string> device_names() {
  int count;
  driver().call("find a GPU", "cuDeviceGetCount", &count);
  std::vector<std::string> names;
  for (int index = 0; index < count; ++index) {
    char name[256];
    driver().call("describe a GPU", "cuDeviceGetName", name, int{sizeof name},
                  driver().device(index));
    names.push_back(name);
  }
  return names;
}

void copy_with(const Device& device, void* result, const void* x, size_t bytes) {
  const Using current(device);
  if (bytes > 0) driver().call("copy", "cuMemcpyAsync", result, x, bytes, device.stream);
  driver().call("copy", "cuStreamSynchronize", device.stream);
}

}  // namespace shoal::cuda
