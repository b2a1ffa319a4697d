// runtime.h in a build without CUDA.
#include "cuda/runtime.h"

namespace shoal::cuda {
namespace {

[[noreturn]] void refuse() {
  throw Error("Shoal was built without CUDA: install it again with nvcc on the PATH");
}

}  // namespace

std::string build() { return ""; }
std::vector<std::string> device_names() { refuse(); }
std::unique_ptr<Queue> open_queue(const Device&) { refuse(); }
void copy_with(const Device&, void*, const void*, size_t) { refuse(); }
Memory allocate_on(const Device&, size_t) { refuse(); }
Handle share(const Memory&) { refuse(); }
Memory open(const Device&, const Handle&) { refuse(); }

}  // namespace shoal::cuda
