// The arithmetic of one action on one segment, as calls to a device's kernels.
#pragma once

#include <optional>
#include <vector>

#include "collectives/plan.h"
#include "kernels/queue.h"

namespace shoal {

// A stretch of the data that is contiguous in memory. The output may be the input.
struct Extent {
  const std::byte* input;
  std::byte* output;
  size_t end;  // in elements from the start of the data
};

// One run of a plan over elements of one type.
struct Pass {
  Queue& queue;
  const std::vector<Extent>& extents;
  size_t chunk_length;
  DType type;
  std::optional<ReduceOp> op;  // none where the plan only copies
  double weight;               // of this rank's input
  // The type that every value is rounded to, if any: whoever holds the value, so that ranks get the
  // same bits. A partial mean is then the mean so far, which cannot overflow. A mix rounds only the
  // change that it makes, so each rank keeps the low bits of its own data.
  std::optional<DType> wire = {};
  double share = 1;         // the output is (1 - share) * the input + share * the result
  double* norms = nullptr;  // see Collective

  size_t partial_size = op ? kernels().reducer(type, *op).partial_size : size_of(type);

  bool converts() const { return wire || share != 1; }
  size_t value_size(Form form) const {
    return form == Form::kPartial && !wire ? partial_size : size_of(wire.value_or(type));
  }
};

inline bool is_copy(const Action& action) {
  return action.sources.size() == 1 && action.sources[0].form == action.form;
}

// Each step covers all the segment's extents before the next begins, so a GPU launches it once.
class Evaluator {
 public:
  // Where a segment's value goes, besides the output. Either may be null.
  struct Targets {
    std::byte *sent, *kept;
  };

  // The operands, if any, start at element `begin`. `weight` is their total.
  void run(const Action& action, const Pass& pass, size_t begin, size_t end, Targets targets,
           double weight);

  // Adds the segment's squared norm, in the pass's input or output, to that of the pass.
  void measure(const Pass& pass, size_t begin, size_t end, Place place);

  // One for each of the action's sources. The data is null for the pass's own input or output.
  std::vector<Operand> operands;
  double divisor = 0;         // of the plan that is running
  std::byte* spares[2] = {};  // a segment of elements each, for a pass that converts

 private:
  // The part of the segment that lies in one extent.
  struct Piece {
    const std::byte* input;
    std::byte* output;
    size_t at, count;  // in elements, from the start of the segment
  };

  void cut(const Pass& pass, size_t begin, size_t end);
  void round_input(const Action& action, const Pass& pass, std::byte* rounded);
  void fold(const Action& action, const Pass& pass, const Piece& piece,
            std::byte* const (&results)[2], double weight);
  void deliver(const Pass& pass, const void* value);

  std::vector<Piece> pieces_;
  std::vector<Operand> contributors_;
};

}  // namespace shoal
