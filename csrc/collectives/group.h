// A set of ranks that run collectives together, in the order that each of them starts them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "collectives/collective.h"
#include "collectives/gpu_path.h"
#include "collectives/meter.h"
#include "collectives/registry.h"

namespace shoal {

// The plans for one range of sizes.
struct Route {
  Plan all_reduce;
  std::optional<Plan> all_gather;
  std::map<int, Plan> broadcasts;  // by root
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
};

class Group {
 public:
  Group(uint32_t id, std::unique_ptr<Transport> transport);

  static Registry<Group>& registry();

  uint32_t id() const { return id_; }
  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }
  Traffic sent() const;  // counting what this rank has fetched from the group's stores
  uint64_t bytes_sent_to(int peer) const { return transport_->bytes_sent_to(peer); }
  const std::shared_ptr<Meter>& meter() const { return meter_; }

  // Takes effect after the collectives that have already started.
  void set_topology(Topology topology, const Cancelled& cancelled = {});

  // Both return the total weight. run() works on the calling thread. start() works on another, and
  // the buffers and the group must outlive the future.
  double run(const Collective& collective, const Cancelled& cancelled = {});
  std::future<double> start(Collective collective);

  void abort(const std::string& reason) { transport_->abort(reason); }

 private:
  class Turn;

  void validate(const Collective& collective) const;
  double execute(const Collective& collective, const Cancelled& cancelled);
  const Plan& choose_plan(const Collective& collective, size_t bytes, Signature& signature) const;
  double follow(const Collective& collective, const Plan& plan, size_t bytes);
  void check_pairing(int64_t to, int64_t source);

  const uint32_t id_;
  const std::unique_ptr<Transport> transport_;
  const std::shared_ptr<Meter> meter_;
  Runner host_;
  GpuPath gpu_;
  Topology topology_;
  uint64_t sequence_ = 0;

  std::atomic<uint64_t> next_ticket_ = 0;
  std::mutex turn_mutex_;
  std::condition_variable turn_changed_;
  uint64_t current_ticket_ = 0;
};

}  // namespace shoal
