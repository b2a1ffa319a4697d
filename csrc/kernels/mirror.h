// Host memory that stands in for a GPU's during a call. It is kept for the next call.
#pragma once

#include "kernels/queue.h"

namespace shoal {

class Mirror {
 public:
  // `body` asks for its buffers with read() and write(). If it throws, the GPU's stay as they were.
  template <class Body>
  void run(const Device& device, const Body& body) {
    device_ = device;
    used_ = 0;
    body();
    for (size_t i = 0; i < used_; ++i) {
      const Block& block = blocks_[i];
      if (block.result) transfer(device_, block.result, block.memory.get(), block.bytes);
    }
  }

  const void* read(const void* data, size_t bytes) { return fetch(data, take(nullptr, bytes)); }
  void* write(void* data, size_t bytes) { return take(data, bytes).memory.get(); }
  void* update(void* data, size_t bytes) { return fetch(data, take(data, bytes)); }

 private:
  struct Block {
    Memory memory;
    size_t capacity = 0, bytes = 0;
    void* result = nullptr;
  };

  Block& take(void* result, size_t bytes) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
    if (!block.memory || block.capacity < bytes) block = {allocate({}, bytes), bytes};
    block.bytes = bytes;
    block.result = result;
    return block;
  }

  void* fetch(const void* data, const Block& block) const {
    transfer(device_, block.memory.get(), data, block.bytes);
    return block.memory.get();
  }

  Device device_;
  std::vector<Block> blocks_;
  size_t used_ = 0;
};

}  // namespace shoal
