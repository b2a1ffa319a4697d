#pragma once

#include <cmath>
#include <vector>

#include "kernels/queue.h"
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

// Run-time arguments reach native code as doubles.
inline int64_t whole_number(double value, const char* what) {
  if (value != std::trunc(value) || std::abs(value) > 0x1p53) {
    throw Error(concat(what, " is a whole number, not ", value));
  }
  return static_cast<int64_t>(value);
}

inline void require_numbers(size_t count, size_t wanted) {
  if (count != wanted) {
    throw Error("a weight, a step, a peer or a coefficient must be a single number");
  }
}

// One call, on a list of buffers of any types.
struct Collective {
  Kind kind = Kind::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  double weight = 1;      // this rank's share of a mean; 0 leaves it out
  uint64_t contents = 0;  // starts as the caller's label; see Signature
  std::vector<Buffer> buffers;
  Wire wire = Wire::kUnchanged;
  int64_t step = 0;              // chooses the phase of a gossip graph
  int64_t to = -1, source = -1;  // an exchange's peers; -1 is nobody
  double share = 1;              // of the mean in the output, of which the rest is the input
  // If not null, gets the squared norms of the input and of the output added to it. They are taken
  // from each segment while it is in the cache, so their last bits vary with the rank.
  double* norms = nullptr;
  Device device = {};  // of every buffer

  // The arguments that may change from one run of an op to the next.
  void set_numbers(const double* numbers, size_t count) {
    require_numbers(count, gossips(kind) ? 1 : 2);
    if (gossips(kind)) {
      step = whole_number(numbers[0], "a step");
    } else if (kind == Kind::kExchange) {
      to = whole_number(numbers[0], "a rank");
      source = whole_number(numbers[1], "a rank");
    } else {
      weight = numbers[0];
      share = numbers[1];
    }
  }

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
