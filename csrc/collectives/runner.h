// Lays out a collective's buffers as passes, and runs them on the memory of one device.
#pragma once

#include "collectives/collective.h"
#include "collectives/executor.h"

namespace shoal {

class Runner {
 public:
  // The transport's messages must be in that device's memory.
  Runner(Transport& transport, const Device& device)
      : size_(transport.size()), executor_(transport, device) {}

  void check(const Plan& plan) const { executor_.check(plan); }

  // Both return the total weight.
  double run(const Collective& collective, const Plan& plan, Queue& queue);
  // An all-reduce of nothing: it returns once every rank has begun the same collective.
  double meet(const Plan& all_reduce, double weight);

 private:
  double run_by_type(const Collective& collective, const Plan& plan, Queue& queue);
  void move(const Collective& collective, const Plan& plan, Queue& queue);
  size_t lay_out(const Collective& collective, std::optional<DType> type);

  const size_t size_;
  Executor executor_;
  std::vector<Extent> extents_;
};

}  // namespace shoal
