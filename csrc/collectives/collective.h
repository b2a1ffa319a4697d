#pragma once

#include <cmath>
#include <vector>

#include "kernels/queue.h"
#include "transport/signature.h"

namespace shoal {

// The output may be the input, and otherwise overlaps nothing. `count` is the input's: see
// Collective::output_count. A send has no output.
struct Buffer {
  size_t bytes() const { return count * size_of(dtype); }  // of the input

  const void* input;
  void* output;
  size_t count;
  DType dtype;
};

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
  int64_t to = -1, source = -1;  // the peers of an exchange or a transfer; -1 is nobody
  double share = 1;              // of the mean in the output, of which the rest is the input
  // If not null, gets the squared norms of the input and of the output added to it. They are taken
  // from each segment while it is in the cache, so their last bits vary with the rank.
  double* norms = nullptr;
  Device device = {};  // of every buffer
  int size = 0;        // of the group, when the outputs were shaped for it; 0 if they suit any
  uint64_t* sequence = nullptr;  // if not null, gets the collective's number among its members

  bool has_blocks() const {
    return kind == Kind::kAllGather || kind == Kind::kReduceScatter || kind == Kind::kAllToAll;
  }

  size_t output_count(size_t count) const {
    return kind == Kind::kAllGather       ? count * size
           : kind == Kind::kReduceScatter ? count / size
                                          : count;
  }

  // For a collective that has blocks. Throws if an input of this shape cannot be cut into them.
  template <class Dimension>
  std::vector<int64_t> output_shape(const Dimension* shape, size_t rank) const {
    std::vector<int64_t> result(shape, shape + rank);
    if (kind == Kind::kAllGather) {
      result.insert(result.begin(), size);
    } else if (rank == 0 || result[0] % size != 0) {
      throw Error(concat(name(kind), " cuts the first axis into a block for each of ", size,
                         " ranks, but ",
                         rank == 0 ? "a number has no axis" : concat("its length is ", result[0]),
                         ": pad it to a multiple of ", size));
    } else if (kind == Kind::kReduceScatter) {
      result[0] /= size;
    }
    return result;
  }

  // The arguments that may change from one run of an op to the next.
  void set_numbers(const double* numbers, size_t count) {
    require_numbers(count, gossips(kind) ? 1 : 2);
    if (gossips(kind)) {
      step = whole_number(numbers[0], "a step");
    } else if (kind == Kind::kExchange || transfers(kind)) {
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
