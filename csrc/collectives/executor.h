// Runs any plan over any transport.
//
// The data is the buffers laid end to end, without copying them. A plan cuts it into chunks, and
// the executor cuts each chunk into segments that fit the transport's staging memory and the cache.
// Several segments are under way at once, each in a different stage.
#pragma once

#include "collectives/evaluator.h"
#include "transport/transport.h"

namespace shoal {

class Executor {
 public:
  // The transport's messages must be in that device's memory.
  Executor(Transport& transport, const Device& device);

  // Throws if the plan cannot run within the transport's limits.
  void check(const Plan& plan) const;

  // Returns the total weight of the result's contributors.
  double run(const Plan& plan, const Pass& pass);

 private:
  struct Pipeline {
    size_t span;    // ticks from a segment's first stage to the end of its last
    size_t stride;  // ticks between the starts of two segments
    size_t depth;   // segments under way
    size_t segment_length;
  };

  Pipeline pipeline(const Plan& plan, size_t chunk_length, size_t value_size) const;
  double act(const Action& action, const Pass& pass, size_t begin, size_t end, size_t first_slot);
  void make_room(const Plan& plan, const Pass& pass, const Pipeline& pipeline, size_t value_size);
  void find_ends(const Plan& plan);
  std::byte* scratch(size_t slot) const { return memory_.get() + slot * slot_bytes_; }

  Transport& transport_;
  const Limits limits_;
  const Device device_;
  Evaluator evaluator_;
  Memory memory_;  // the scratch slots, and then the evaluator's spare segments
  size_t memory_bytes_ = 0, slot_bytes_ = 0;
  std::vector<double> scratch_weights_;
  // For each chunk: its first action, and the last that writes its output.
  std::vector<std::pair<const Action*, const Action*>> ends_;
  double total_weight_ = 0;  // as the first chunk's result reports it
};

}  // namespace shoal
