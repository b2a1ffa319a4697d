// The part of runtime.h that needs only NVIDIA's driver, so that every build has it.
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

}  // namespace

// TensorFlow, PyTorch, CuPy, JAX and CUDA's runtime all work in a device's primary context. It is
// never released, because that would take Shoal's own memory with it.
Using::Using(const Device& device) {
  thread_local std::vector<void*> contexts;
  if (contexts.size() <= static_cast<size_t>(device.index)) contexts.resize(device.index + 1);
  void*& context = contexts[device.index];
  if (!context) {
    driver().call("use the GPU", "cuDevicePrimaryCtxRetain", &context,
                  driver().device(device.index));
  }
  static const auto push = driver().find<int(void*)>("cuCtxPushCurrent_v2");
  driver().check(push(context), "use the GPU");
}

Using::~Using() {
  static const auto pop = driver().find<int(void**)>("cuCtxPopCurrent_v2");
  void* context;
  pop(&context);
}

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
  static const auto copy = driver().find<int(void*, const void*, size_t, void*)>("cuMemcpyAsync");
  static const auto wait = driver().find<int(void*)>("cuStreamSynchronize");
  const Using current(device);
  if (bytes > 0) driver().check(copy(result, x, bytes, device.stream), "copy");
  driver().check(wait(device.stream), "copy");
}

}  // namespace shoal::cuda
