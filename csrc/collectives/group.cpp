#include "collectives/group.h"

#include <numeric>
#include <set>

#include "collectives/gpu_path.h"
#include "collectives/native_sum.h"
#include "collectives/plans.h"
#include "transport/view.h"

namespace shoal {
namespace {

// Within these, a weighted sum of 16-bit values neither overflows nor underflows its partial type.
constexpr double kLeastWeight = 1e-12, kGreatestWeight = 1e12;

using Turn = Endpoint::Turn;

std::string describe_peer(int64_t rank) {
  return rank == kNoRank ? "nobody" : concat("rank ", rank);
}

}  // namespace

// One list of members, and what runs their collectives.
struct Group::Team {
  Team(Endpoint& endpoint, std::vector<int> members)
      : view(endpoint.in_use, std::move(members)),
        sequence(endpoint.sequences[view.key()]),
        host(view, {}),
        gpu(view, host),
        own_sum(endpoint.transport->own_sum(view.members())),
        all_to_all(all_to_all_plan(rank(), size())) {}

  int rank() const { return view.rank(); }
  int size() const { return view.size(); }

  const Plan& choose_plan(const Collective& collective, size_t bytes, Signature& signature) const;
  double follow(const Collective& collective, const Plan& plan, size_t bytes);
  void check_pairing(int64_t to, int64_t source);

  View view;
  uint64_t& sequence;
  Runner host;
  GpuPath gpu;
  const Transport::OwnSum own_sum;
  std::optional<NativeSum> native;
  Topology topology{};
  const Plan all_to_all;
};

Group::Group(uint32_t id, std::unique_ptr<Transport> transport)
    : id_(id), endpoint_(std::make_shared<Endpoint>(std::move(transport))) {
  std::vector<int> all(endpoint_->transport->size());
  std::iota(all.begin(), all.end(), 0);
  set_members(std::move(all));
}

Group::Group(uint32_t id, const Group& other, std::vector<int> members)
    : id_(id), endpoint_(other.endpoint_) {
  set_members(std::move(members));
}

Group::~Group() = default;

Registry<Group>& Group::registry() {
  static Registry<Group> groups;
  return groups;
}

std::vector<int> Group::members() const { return std::atomic_load(&team_)->view.members(); }

Traffic Group::sent() const {
  const Traffic sent = endpoint_->transport->sent(), fetched = meter()->fetched();
  return {sent.bytes + fetched.bytes, sent.messages + fetched.messages, sent.waiting};
}

uint64_t Group::bytes_sent_to(int peer) const {
  return std::atomic_load(&team_)->view.bytes_sent_to(peer);
}

void Group::set_topology(Topology topology, const Cancelled& cancelled) {
  if (topology.routes.count(0) == 0) throw Error("a topology needs a route from 0 bytes up");
  const Turn turn(*endpoint_, endpoint_->take_ticket(), cancelled);
  const Runner& host = team_->host;
  for (auto& [least_bytes, route] : topology.routes) {
    host.check(route.all_reduce);
    if (route.all_gather) {
      host.check(*route.all_gather);
      host.check(route.reduce_scatter.emplace(reduce_scatter_plan(*route.all_gather)));
    }
    for (const auto& [root, plan] : route.broadcasts) host.check(plan);
  }
  for (const Gossip* gossip : {&topology.mix, &topology.push}) {
    for (const Plan& plan : gossip->phases) host.check(plan);
  }
  team_->topology = std::move(topology);
}

void Group::set_members(std::vector<int> members, const Cancelled& cancelled) {
  const std::set<int> distinct(members.begin(), members.end());
  const int ranks = endpoint_->transport->size();
  if (distinct.empty() || distinct.size() != members.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= ranks) {
    throw Error(concat("a group's members are one or more different ranks from 0 to ", ranks - 1));
  }
  const Turn turn(*endpoint_, endpoint_->take_ticket(), cancelled);
  std::atomic_store(&team_, std::make_shared<Team>(*endpoint_, std::move(members)));
  rank_ = team_->rank();
  size_ = team_->size();
}

void Group::emulate(std::shared_ptr<VirtualNetwork> network, const Cancelled& cancelled) {
  const Turn turn(*endpoint_, endpoint_->take_ticket(), cancelled);
  endpoint_->emulated.set_network(network);
  endpoint_->in_use = network ? &endpoint_->emulated : endpoint_->transport.get();
}

bool Group::idle(int peer, const Cancelled& cancelled) {
  const Turn turn(*endpoint_, endpoint_->take_ticket(), cancelled);
  return endpoint_->transport->idle(team_->view.members().at(peer), cancelled);
}

double Group::run(const Collective& collective, const Cancelled& cancelled) {
  validate(collective);
  const Turn turn(*endpoint_, endpoint_->take_ticket(), cancelled);
  return execute(collective, cancelled);
}

std::future<double> Group::start(Collective collective) {
  validate(collective);
  const uint64_t ticket = endpoint_->take_ticket();
  try {
    return std::async(std::launch::async, [this, ticket, collective = std::move(collective)] {
      const Turn turn(*endpoint_, ticket, {});
      return execute(collective, {});
    });
  } catch (const std::system_error& error) {
    const Turn skipped(*endpoint_, ticket, {});
    throw Error(concat("cannot start a thread for ", name(collective.kind), ": ", error.what()));
  }
}

uint64_t Group::collectives_so_far() const {
  const Turn turn(*endpoint_, endpoint_->take_ticket(), {});
  return team_->sequence;
}

// A call refused here has not begun, so the group stays usable.
void Group::validate(const Collective& collective) const {
  const bool all_reduces = collective.kind == Kind::kAllReduce, mixes = gossips(collective.kind);
  const bool adds =
      all_reduces && (collective.op == ReduceOp::kSum || collective.op == ReduceOp::kMean);
  if (collective.wire != Wire::kUnchanged && !adds && !mixes &&
      collective.kind != Kind::kExchange) {
    throw Error(concat("only a sum, a mean, a mix and an exchange take a wire, not the ",
                       all_reduces ? name(collective.op) : name(collective.kind)));
  }
  if (mixes) {
    if (collective.step < 0) throw Error(concat("a step is 0 or more, not ", collective.step));
    for (const Buffer& buffer : collective.buffers) {
      if (is_floating(buffer.dtype)) continue;
      throw Error(concat("cannot mix ", name(buffer.dtype), ": cast it to a floating-point type"));
    }
  }
  if (collective.share != 1 && !(all_reduces && collective.op == ReduceOp::kMean)) {
    throw Error("only the mean takes a share");
  }
  if (collective.norms && collective.kind != Kind::kAllReduce)
    throw Error("only an all-reduce measures norms");
  if (!reduces(collective.kind)) return;
  const double weight = collective.weight;
  if (weight != 0 && !(weight >= kLeastWeight && weight <= kGreatestWeight)) {
    throw Error(concat("a weight is 0 or between ", kLeastWeight, " and ", kGreatestWeight,
                       ", not ", weight));
  }
  if (weight != 1 && collective.op != ReduceOp::kMean) {
    throw Error(concat("only the mean takes a weight, not the ", name(collective.op)));
  }
  for (const Buffer& buffer : collective.buffers) {
    kernels().reducer(buffer.dtype, collective.op);
    if (!is_floating(buffer.dtype) && weight != 0 && weight != 1) {
      throw Error(concat("a mean of ", name(buffer.dtype), " takes the weight 0 or 1, not ", weight,
                         ": cast it to a floating-point type"));
    }
  }
}

double Group::execute(const Collective& collective, const Cancelled& cancelled) {
  Team& team = choose_team(collective);
  Signature signature{};
  size_t bytes = 0;
  for (const Buffer& buffer : collective.buffers) {
    signature.elements += buffer.count;
    bytes += buffer.count * size_of(buffer.dtype);
  }
  signature.root = collective.root;
  signature.kind = collective.kind;
  const Plan& plan = team.choose_plan(collective, bytes, signature);
  signature.sequence = ++team.sequence;
  if (collective.sequence) *collective.sequence = signature.sequence;
  signature.contents = hash_step(collective.contents, collective.device.is_host());
  signature.topology = team.topology.fingerprint;
  signature.group = team.view.key();
  signature.buffers = collective.buffers.size();
  signature.op = collective.op;
  signature.wire = collective.wire;
  if (!collective.buffers.empty()) signature.dtype = collective.buffers.front().dtype;
  team.view.begin(signature, cancelled);

  const Traffic before = team.view.sent();
  const Clock::time_point start = Clock::now();
  const auto measure = [&](bool failed) {
    meter()->add({Meter::kCollectives, name(collective.kind),
                  static_cast<int64_t>(signature.sequence), start, team.view.sent() - before, bytes,
                  failed});
  };
  try {
    const double total_weight = team.follow(collective, plan, bytes);
    measure(false);
    return total_weight;
  } catch (const std::exception& error) {
    measure(true);
    abort(concat("rank ", endpoint_->transport->rank(), " failed in ", describe(signature), ": ",
                 error.what()));
    throw;
  }
}

// A transfer is a collective of the two ranks alone.
Group::Team& Group::choose_team(const Collective& collective) {
  const int own = endpoint_->transport->rank();
  if (rank() < 0)
    throw Error(
        concat("rank ", own, " called ", name(collective.kind), " on a group that it is not in"));
  if (collective.size != 0 && collective.size != size()) {
    throw Error(concat("this ", name(collective.kind), " was compiled for ", collective.size,
                       " ranks, and the group now has ", size(), ": trace it again"));
  }
  if (collective.kind == Kind::kAllToAll) team_->host.check(team_->all_to_all);
  if (!transfers(collective.kind)) return *team_;
  const bool sends = collective.kind == Kind::kSend;
  const int64_t peer = sends ? collective.to : collective.source;
  if (peer < 0 || peer >= size() || peer == rank()) {
    throw Error(concat("rank ", rank(), " cannot ", sends ? "send to" : "receive from", " rank ",
                       peer, ": name another of the ranks 0 to ", size() - 1));
  }
  const int other = team_->view.members()[peer];
  std::unique_ptr<Team>& pair = pairs_[other];
  if (!pair) {
    pair =
        std::make_unique<Team>(*endpoint_, std::vector{std::min(own, other), std::max(own, other)});
    Route& route = pair->topology.routes[0];
    route.all_reduce = pair_all_reduce_plan(pair->rank());
    for (const int sender : {0, 1}) route.broadcasts[sender] = transfer_plan(pair->rank(), sender);
  }
  return *pair;
}

// A mix also notes its phase in the signature, and a transfer its sender.
const Plan& Group::Team::choose_plan(const Collective& collective, size_t bytes,
                                     Signature& signature) const {
  if (topology.routes.empty())
    throw Error(
        "the group has no topology that suits its size: give it one with its set_topology()");
  const Route& route = std::prev(topology.routes.upper_bound(bytes))->second;
  if (collective.kind == Kind::kAllGather) {
    if (route.all_gather) return *route.all_gather;
  } else if (collective.kind == Kind::kReduceScatter) {
    if (route.reduce_scatter) return *route.reduce_scatter;
  } else if (collective.kind == Kind::kAllToAll) {
    return all_to_all;
  } else if (transfers(collective.kind)) {
    const int sender = collective.kind == Kind::kSend ? rank() : 1 - rank();
    signature.kind = Kind::kSend;
    signature.root = view.members()[sender];
    return route.broadcasts.at(sender);
  } else if (collective.kind == Kind::kBroadcast) {
    const auto found = route.broadcasts.find(collective.root);
    if (found != route.broadcasts.end()) return found->second;
  } else if (gossips(collective.kind)) {
    const Gossip& gossip = collective.kind == Kind::kMix ? topology.mix : topology.push;
    if (!gossip.refusal.empty()) throw Error(gossip.refusal);
    if (!gossip.phases.empty()) {
      signature.root = collective.step % gossip.phases.size();
      return gossip.phases[signature.root];
    }
  } else {
    return route.all_reduce;
  }
  throw Error(concat("this ", name(collective.kind), " has not been planned"));
}

double Group::Team::follow(const Collective& collective, const Plan& plan, size_t bytes) {
  const Plan& all_reduce = topology.routes.at(0).all_reduce;
  const auto run = [&](const Plan& chosen) {
    if (!collective.device.is_host()) return gpu.run(collective, chosen, all_reduce, topology.nccl);
    return host.run(collective, chosen, *Queue::open({}));
  };
  if (collective.kind == Kind::kExchange) {
    check_pairing(collective.to, collective.source);
    run(exchange_plan(rank(), collective.to, collective.source));
  } else if (collective.buffers.empty()) {
    return host.meet(all_reduce, collective.weight);
  } else if (topology.native && own_sum && !view.is_emulated() && collective.device.is_host() &&
             Handover::handles(collective)) {
    if (!native) native.emplace(own_sum, size());
    return native->all_reduce(collective,
                              [&](double weight) { return host.meet(all_reduce, weight); });
  } else if (collective.kind == Kind::kAllReduce) {
    return run(plan);
  } else if (gossips(collective.kind)) {
    run(plan);
  } else {
    // A rank that only sends would never notice one that disagrees.
    const bool one_way = collective.kind == Kind::kBroadcast || transfers(collective.kind);
    if (one_way || bytes == 0) host.meet(all_reduce, 1);
    if (bytes > 0) run(plan);
  }
  return size();
}

// Peers are no part of the signature, because each rank has its own. So all ranks look at all of
// them before any data moves, and find the same fault.
void Group::Team::check_pairing(int64_t to, int64_t source) {
  std::vector<int64_t> peers(2 * size());
  peers[2 * rank()] = to;
  peers[2 * rank() + 1] = source;
  Collective sharing{Kind::kAllReduce, ReduceOp::kSum, 0, 1, 0, {}};
  sharing.buffers.push_back({peers.data(), peers.data(), peers.size(), DType::kInt64});
  host.run(sharing, topology.routes.at(0).all_reduce, *Queue::open({}));
  const char* const verbs[] = {" sends to ", " receives from "};
  for (int rank = 0; rank < size(); ++rank) {
    for (int side : {0, 1}) {
      const int64_t peer = peers[2 * rank + side];
      if (peer == kNoRank || peer == rank) continue;
      const bool exists = peer >= 0 && peer < size();
      if (exists && peers[2 * peer + !side] == rank) continue;
      throw Error(concat(
          "in an exchange, rank ", rank, verbs[side], "rank ", peer, ", but ",
          exists ? concat("rank ", peer, verbs[!side], describe_peer(peers[2 * peer + !side]))
                 : concat("the ranks are 0 to ", size() - 1)));
    }
  }
}

}  // namespace shoal
