// Runs any plan over any transport.
//
// The data is the buffers laid end to end, without copying them. A plan cuts it into chunks, and
// the executor cuts each chunk into segments that fit the transport's staging memory and the cache.
// Several segments are under way at once, each in a different stage.
#pragma once

#include <optional>
#include <vector>

#include "collectives/plan.h"
#include "kernels/kernels.h"
#include "transport/transport.h"

namespace shoal {

// A stretch of the data that is contiguous in memory. The output may be the input.
struct Extent {
  const std::byte* input;
  std::byte* output;
  size_t end;  // in elements from the start of the data
};

// One run of a plan over elements of one type.
struct Pass {
  const std::vector<Extent>& extents;
  size_t chunk_length;
  DType type;
  const Reducer* reducer;  // null where the plan only copies
  double weight;           // of this rank's input
  // The reducer's type, if every value is rounded to it: whoever holds the value, so that ranks get
  // the same bits. A partial mean is then the mean so far, which cannot overflow. A mix rounds only
  // the change that it makes, so each rank keeps the low bits of its own data.
  std::optional<DType> wire = {};
  double share = 1;  // the output is (1 - share) * the input + share * the result

  bool converts() const { return wire || share != 1; }
};

class Executor {
 public:
  explicit Executor(Transport& transport);

  // Throws if the plan cannot run within the transport's limits.
  void check(const Plan& plan) const;

  // Returns the total weight of the result's contributors.
  double run(const Plan& plan, const Pass& pass);

 private:
  struct Pipeline {
    size_t stride;  // ticks between the starts of two segments
    size_t depth;   // segments under way
    size_t segment_length;
  };

  struct alignas(64) Line {
    std::byte bytes[64];
  };

  Pipeline pipeline(const Plan& plan, size_t chunk_length, size_t value_size) const;
  double act(const Action& action, const Pass& pass, size_t begin, size_t end, size_t first_slot);
  void convert(const Action& action, const Pass& pass, const Extent& at,
               std::byte* const (&results)[2], size_t count, double weight);
  void compute(const Action& action, const Pass& pass, std::byte* const (&results)[2], size_t count,
               double weight);
  std::byte* scratch(size_t slot) { return scratch_[slot * slot_lines_].bytes; }

  Transport& transport_;
  const Limits limits_;
  std::vector<Line> scratch_;
  size_t slot_lines_ = 0;
  std::vector<double> scratch_weights_;
  std::vector<Line> value_, widened_;  // one segment each, for a pass that converts
  double divisor_ = 0;                 // of the plan that is running
  double total_weight_ = 0;            // as the first chunk's result reports it
  std::vector<Operand> operands_;
  std::vector<Operand> contributors_;
};

}  // namespace shoal
