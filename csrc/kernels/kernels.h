// The CPU kernels, in the best instruction set that this processor has.
#pragma once

#include <vector>

#include "kernels/types.h"

namespace shoal {

struct Operand {
  const void* data;
  bool partial;   // holds the reduction's Partial type, already weighted, and not elements
  double weight;  // used by the mean
};

// Folds the operands from left to right. A result may be one of the operands.
struct Reduction {
  const Operand* operands;
  size_t operand_count;  // at least one
  void* results[2];      // the second may be null
  size_t count;
  bool finish;          // store elements, and not partial values
  double total_weight;  // a finished mean is divided by this
};

struct Reducer {
  void (*run)(const Reduction&);
  size_t partial_size;
};

// result = a x + b y. The result may be x or y.
using Blender = void (*)(void* result, double a, const void* x, double b, const void* y,
                         size_t count);

struct Kernels {
  const char* instruction_set;
  Reducer reducers[kNumericDTypes][kReduceOps];
  Blender blenders[kNumericDTypes];
  double (*dots[kFloatingDTypes])(const void* x, const void* y, size_t count);
  // By the result's type, then the input's. The two must not overlap.
  void (*casts[kFloatingDTypes][kFloatingDTypes])(void* result, const void* x, size_t count);
  void (*copy)(void* result, const void* x, size_t bytes);

  const Reducer& reducer(DType type, ReduceOp op) const;
};

// The builds that this processor can run, best first. They all give the same numbers.
const std::vector<const Kernels*>& available_kernels();

// The best build, or the one that SHOAL_INSTRUCTION_SET names.
const Kernels& kernels();

// TensorFlow's threads flush subnormal numbers to zero, which would make a result depend on the
// calling thread. The host's queue holds one of these.
class KeepSubnormals {
 public:
  KeepSubnormals();
  ~KeepSubnormals();
  KeepSubnormals(const KeepSubnormals&) = delete;
  KeepSubnormals& operator=(const KeepSubnormals&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace shoal
