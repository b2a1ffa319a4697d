// All that the rest of Shoal needs from CUDA, without CUDA's headers. In a build without CUDA,
// absent.cpp and driver.cpp define it. Every failure is an Error.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "kernels/queue.h"

namespace shoal::cuda {

// The toolkit's version and the architectures compiled for, or nothing in a build without CUDA.
std::string build();

// The names of the GPUs that this process sees. Throws, with the cause, if it can use none.
std::vector<std::string> device_names();

// The GPU's side of kernels/queue.h. A queue keeps its device current on this thread.
Memory allocate_on(const Device& device, size_t bytes);
void copy_with(const Device& device, void* result, const void* x, size_t bytes);
std::unique_ptr<Queue> open_queue(const Device& device);

// With a handle, another process of this host can open an allocation.
using Handle = std::array<std::byte, 64>;
Handle share(const Memory& memory);
Memory open(const Device& device, const Handle& handle);

}  // namespace shoal::cuda
