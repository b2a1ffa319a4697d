// Hands sums and means to NCCL, which is loaded when first needed.
#pragma once

#include <functional>

#include "collectives/handover.h"

namespace shoal {

class Nccl {
 public:
  // Every rank makes one, at the same point of a collective that has begun on `host`.
  Nccl(const std::string& library, Transport& host, const Device& device);
  ~Nccl();
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  // `meet` waits on the host for every rank, and returns the total of their weights. NCCL's kernels
  // spin until every rank has started its own, so none starts before all ranks are ready.
  double all_reduce(const Collective& collective, Queue& queue,
                    const std::function<double(double weight)>& meet);

 private:
  struct Library;

  const std::unique_ptr<const Library> library_;
  Handover handover_;
  void* communicator_ = nullptr;
};

}  // namespace shoal
