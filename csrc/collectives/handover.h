// Hands sums and means to another library's all-reduce.
//
// Shoal's kernels weigh a list into one buffer, the library adds that up, and the kernels divide it
// out.
#pragma once

#include "collectives/collective.h"
#include "transport/transport.h"

namespace shoal {

class Handover {
 public:
  // The library gets up to `bytes` at a time.
  Handover(const Device& device, size_t bytes);

  // Libraries lack some integer types, and their minimum and maximum do not propagate NaN.
  static bool handles(const Collective& collective);

  void all_reduce(const Collective& collective, Queue& queue, double total_weight,
                  const Transport::OwnSum& sum);

 private:
  struct Piece;

  void reduce_pieces(const Collective& collective, const std::vector<Piece>& pieces, size_t length,
                     Queue& queue, const Transport::OwnSum& sum);

  const size_t bytes_;
  const Memory fused_;
  double total_weight_ = 0;
};

}  // namespace shoal
