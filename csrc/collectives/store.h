// One-sided model exchange: each rank publishes versions of its weights, and any rank reads the
// latest whole one. Neither side ever waits for the other.
//
// A reader pins the slot that it reads. A writer has a slot for each other rank's pin, one for its
// latest version and one to write, and takes the lowest free one, so it seldom touches more than
// two. Each host has its own file. A rank on another host is read through its network thread.
#pragma once

#include <atomic>

#include "collectives/collective.h"
#include "collectives/meter.h"
#include "collectives/registry.h"
#include "kernels/mirror.h"
#include "transport/emulated.h"
#include "transport/shared_file.h"

namespace shoal {

class Network;

class Store {
 public:
  // Where a rank is, in a job that MPI started: its process, and the store's id there.
  using Address = std::pair<int, uint32_t>;

  // A file for the `writers` on this host, among `size` ranks whose versions take `bytes`, with
  // each buffer rounded up to a cache line.
  static std::shared_ptr<SharedFile> create_file(int writers, int size, size_t bytes);

  Store(std::shared_ptr<SharedFile> file, int rank, int size, size_t bytes,
        std::shared_ptr<Meter> meter, std::shared_ptr<Network> network = {},
        std::vector<Address> addresses = {});

  static Registry<Store>& registry();

  // `members` are this store's ranks in the transport.
  void emulate_with(std::shared_ptr<Emulated> emulated, std::vector<int> members);

  // One thread of each rank calls these at a time.
  void publish(const Collective& values, int64_t version, const Cancelled& cancelled = {});
  // Each output becomes a * input + b * the peer's value, or the peer's value itself if a, b =
  // 0, 1. Returns the number that the peer gave that version.
  int64_t fetch(const Collective& values, int64_t peer, double a, double b,
                const Cancelled& cancelled = {});

  Mirror mirror;  // for weights on a GPU: see through_host.h

 private:
  class Slots;

  bool is_near(int rank) const;
  Memory read(int peer, const Cancelled& cancelled);
  size_t checked_payload(const Collective& values) const;

  const int rank_, size_;
  const size_t bytes_;
  const std::shared_ptr<Meter> meter_;
  const std::shared_ptr<Network> network_;
  const std::vector<Address> addresses_;
  std::shared_ptr<Slots> slots_;  // which the network keeps too
  Memory fetched_;                // from another host
  std::shared_ptr<Emulated> emulated_;
  std::vector<int> members_;
};

}  // namespace shoal
