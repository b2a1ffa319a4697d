// Ranks that run collectives together. A process runs those of all its groups one at a time, in the
// order that it starts them.
#pragma once

#include <atomic>
#include <future>
#include <map>
#include <memory>
#include <optional>

#include "collectives/collective.h"
#include "collectives/endpoint.h"
#include "collectives/plan.h"
#include "collectives/registry.h"

namespace shoal {

// The plans for one range of sizes.
struct Route {
  Plan all_reduce;
  std::optional<Plan> all_gather;
  std::map<int, Plan> broadcasts;           // by root
  std::optional<Plan> reduce_scatter = {};  // the group derives it from all_gather
};

// The plans of a gossip graph, one for each phase of its period, or else why there are none.
struct Gossip {
  std::vector<Plan> phases;
  std::string refusal;
};

struct Topology {
  uint64_t fingerprint;
  std::map<size_t, Route> routes;  // by the least number of bytes that each serves; one is at 0
  Gossip mix = {}, push = {};
  std::string nccl = {};  // the library that takes sums and means on a GPU, if any does
  bool native = false;    // MPI takes those on the host
};

class Group {
 public:
  // All the ranks of a transport.
  Group(uint32_t id, std::unique_ptr<Transport> transport);
  // Some ranks of the transport that `other` uses. This process need not be one of them.
  Group(uint32_t id, const Group& other, std::vector<int> members);
  ~Group();

  static Registry<Group>& registry();

  uint32_t id() const { return id_; }
  int rank() const { return rank_; }  // -1 if this process is no member
  int size() const { return size_; }
  std::vector<int> members() const;

  // These count all the groups of the process.
  Traffic sent() const;  // with what this rank has fetched from stores
  uint64_t bytes_sent_to(int peer) const;
  const std::shared_ptr<Meter>& meter() const { return endpoint_->meter; }

  // Both take effect after the collectives that have already started. New members need a new
  // topology.
  void set_topology(Topology topology, const Cancelled& cancelled = {});
  void set_members(std::vector<int> members, const Cancelled& cancelled = {});

  // For all the groups of the process, from the same point on every rank. Null ends it.
  void emulate(std::shared_ptr<VirtualNetwork> network, const Cancelled& cancelled = {});
  std::shared_ptr<Emulated> emulated() const { return {endpoint_, &endpoint_->emulated}; }

  // Both return the total weight. run() works on the calling thread. start() works on another, and
  // the buffers and the group must outlive the future.
  double run(const Collective& collective, const Cancelled& cancelled = {});
  std::future<double> start(Collective collective);

  // Transport::idle(), for a rank of this group.
  bool idle(int peer, const Cancelled& cancelled = {});

  void abort(const std::string& reason) { endpoint_->transport->abort(reason); }
  void interrupt() { endpoint_->interrupt(); }

  // For a Bypass, which decides who takes part before it runs a collective.
  void validate(const Collective& collective) const;
  Transport& base_transport() const { return *endpoint_->transport; }
  uint64_t collectives_so_far() const;  // of these members, once those that have started are over

 private:
  struct Team;

  double execute(const Collective& collective, const Cancelled& cancelled);
  Team& choose_team(const Collective& collective);

  const uint32_t id_;
  const std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<Team> team_;  // replaced atomically, by the holder of a turn
  std::map<int, std::unique_ptr<Team>>
      pairs_;  // for transfers, by the peer's rank in the transport
  std::atomic<int> rank_, size_;
};

}  // namespace shoal
