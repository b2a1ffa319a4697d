// Hands sums and means to NCCL, which is loaded when first needed.
//
// Shoal's kernels weigh a list into one buffer, NCCL adds that up, and the kernels divide it out.
#pragma once

#include <functional>

#include "collectives/collective.h"
#include "transport/transport.h"

namespace shoal {

class Nccl {
 public:
  // Every rank makes one, at the same point of a collective that has begun on `host`.
  Nccl(const std::string& library, Transport& host, const Device& device);
  ~Nccl();
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  // NCCL lacks some integer types, and its minimum and maximum do not propagate NaN.
  static bool handles(const Collective& collective);

  // `meet` waits on the host for every rank, and returns the total of their weights. NCCL's kernels
  // spin until every rank has started its own, so none starts before all ranks are ready.
  double all_reduce(const Collective& collective, Queue& queue,
                    const std::function<double(double weight)>& meet);

 private:
  struct Library;
  struct Piece;

  void reduce_pieces(const Collective& collective, const std::vector<Piece>& pieces, size_t length,
                     Queue& queue, const std::function<double(double)>& meet);

  const std::unique_ptr<const Library> library_;
  const Memory fused_;
  void* communicator_ = nullptr;
  double total_weight_ = 0;
};

}  // namespace shoal
