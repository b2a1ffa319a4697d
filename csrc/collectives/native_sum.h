// Hands sums and means on the host to MPI's own all-reduce.
#pragma once

#include "collectives/handover.h"

namespace shoal {

class NativeSum {
 public:
  NativeSum(Transport::OwnSum sum, int size);

  // `meet` waits for every rank, and returns the total of their weights. MPI's call cannot be
  // cancelled and checks nothing, so no rank makes it before all have come to the same collective.
  double all_reduce(const Collective& collective, const std::function<double(double weight)>& meet);

 private:
  const Transport::OwnSum sum_;
  const int size_;
  Handover handover_;
};

}  // namespace shoal
