#pragma once

#include <vector>

#include "transport/signature.h"

namespace shoal {

// The output may be the input, and otherwise overlaps nothing. An all-gather's output holds `count`
// elements from each rank.
struct Buffer {
  const void* input;
  void* output;
  size_t count;
  DType dtype;
};

inline uint64_t hash_step(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

// One call, on a list of buffers of any types.
struct Collective {
  Kind kind = Kind::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  double weight = 1;      // this rank's share of a mean; 0 leaves it out
  uint64_t contents = 0;  // starts as the caller's label; see Signature
  std::vector<Buffer> buffers;

  template <class Dimension>
  void add(const void* input, void* output, DType dtype, const Dimension* shape, size_t rank) {
    size_t count = 1;
    contents = hash_step(contents, (rank + 1) << 8 | static_cast<uint64_t>(dtype));
    for (size_t i = 0; i < rank; ++i) {
      count *= shape[i];
      contents = hash_step(contents, shape[i]);
    }
    buffers.push_back({input, output, count, dtype});
  }
};

}  // namespace shoal
