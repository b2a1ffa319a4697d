// The calls that driver.cpp makes to NVIDIA's driver. As there, a copy needs a current context.
#include "cuda/tests/stand_in_driver.h"

#include <cstring>

namespace {

constexpr int kInvalidContext = 201;
thread_local int contexts = 0;

void* unmarked(uintptr_t address) { return reinterpret_cast<void*>(address & ~kDeviceMark); }

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &contexts, 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return ++contexts, 0; }
int cuCtxPopCurrent_v2(void**) { return --contexts, 0; }
int cuStreamSynchronize(void*) { return contexts > 0 ? 0 : kInvalidContext; }

int cuMemcpyAsync(uintptr_t result, uintptr_t x, size_t bytes, void*) {
  if (contexts == 0) return kInvalidContext;
  std::memmove(unmarked(result), unmarked(x), bytes);
  return 0;
}
}
