// All that the rest of Shoal needs from CUDA, without CUDA's headers. In a build without CUDA,
// absent.cpp defines it. Every failure is an Error.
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

// Makes the device current on this thread for as long as the queue lives.
std::unique_ptr<Queue> open_queue(const Device& device);

// Copies between the host and the device after the stream's earlier work, and waits for that.
void transfer(const Device& device, void* result, const void* x, size_t bytes);

// Device memory, which is released with its last copy.
using Memory = std::shared_ptr<std::byte>;
Memory allocate(const Device& device, size_t bytes);

// With a handle, another process of this host can open an allocation.
using Handle = std::array<std::byte, 64>;
Handle share(const Memory& memory);
Memory open(const Device& device, const Handle& handle);

}  // namespace shoal::cuda
