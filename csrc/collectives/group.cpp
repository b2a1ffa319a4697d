#include "collectives/group.h"

namespace shoal {
namespace {

// Within these, a weighted sum of 16-bit values neither overflows nor underflows its partial type.
constexpr double kLeastWeight = 1e-12, kGreatestWeight = 1e12;

constexpr int64_t kNobody = -1;

// The output is `source`'s input, or zeros if that is nobody.
Plan exchange_plan(int rank, int to, int source) {
  const Source input = {Place::kInput, 0, Form::kRaw};
  Plan plan{1, 0, 1, 1, {{}, {{0, {}, Form::kRaw, true, -1, {}}}}};
  if (to != kNobody && to != rank)
    plan.stages[0].push_back({0, {input}, Form::kRaw, false, -1, {to}});
  if (source != kNobody) {
    plan.stages[1][0].sources = {source == rank ? input : Source{Place::kPeer, source, Form::kRaw}};
  }
  return plan;
}

std::string describe_peer(int64_t rank) {
  return rank == kNobody ? "nobody" : concat("rank ", rank);
}

}  // namespace

// Holds the group from the moment that every earlier ticket has finished.
class Group::Turn {
 public:
  Turn(Group& group, uint64_t ticket, const Cancelled& cancelled) : group_(group) {
    std::unique_lock lock(group.turn_mutex_);
    const auto arrived = [&] { return group.current_ticket_ == ticket; };
    for (bool aborted = false; !arrived();) {
      if (group.turn_changed_.wait_for(lock, std::chrono::milliseconds(50), arrived)) break;
      lock.unlock();
      // The earlier tickets then fail promptly, and this one fails when it begins.
      if (!aborted && cancelled && (aborted = cancelled())) {
        group.abort(concat("rank ", group.rank(), " was interrupted"));
      }
      lock.lock();
    }
  }

  ~Turn() {
    const std::lock_guard lock(group_.turn_mutex_);
    ++group_.current_ticket_;
    group_.turn_changed_.notify_all();
  }

  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

 private:
  Group& group_;
};

Group::Group(uint32_t id, std::unique_ptr<Transport> transport)
    : id_(id),
      transport_(std::move(transport)),
      meter_(std::make_shared<Meter>(rank())),
      host_(*transport_, {}),
      gpu_(*transport_, host_) {}

Registry<Group>& Group::registry() {
  static Registry<Group> groups;
  return groups;
}

Traffic Group::sent() const {
  const Traffic sent = transport_->sent(), fetched = meter_->fetched();
  return {sent.bytes + fetched.bytes, sent.messages + fetched.messages, sent.waiting};
}

void Group::set_topology(Topology topology, const Cancelled& cancelled) {
  if (topology.routes.count(0) == 0) throw Error("a topology needs a route from 0 bytes up");
  for (const auto& [least_bytes, route] : topology.routes) {
    host_.check(route.all_reduce);
    if (route.all_gather) host_.check(*route.all_gather);
    for (const auto& [root, plan] : route.broadcasts) host_.check(plan);
  }
  for (const Gossip* gossip : {&topology.mix, &topology.push}) {
    for (const Plan& plan : gossip->phases) host_.check(plan);
  }
  const Turn turn(*this, next_ticket_++, cancelled);
  topology_ = std::move(topology);
}

double Group::run(const Collective& collective, const Cancelled& cancelled) {
  validate(collective);
  const Turn turn(*this, next_ticket_++, cancelled);
  return execute(collective, cancelled);
}

std::future<double> Group::start(Collective collective) {
  validate(collective);
  const uint64_t ticket = next_ticket_++;
  try {
    return std::async(std::launch::async, [this, ticket, collective = std::move(collective)] {
      const Turn turn(*this, ticket, {});
      return execute(collective, {});
    });
  } catch (const std::system_error& error) {
    const Turn skipped(*this, ticket, {});
    throw Error(concat("cannot start a thread for ", name(collective.kind), ": ", error.what()));
  }
}

// A call refused here has not begun, so the group stays usable.
void Group::validate(const Collective& collective) const {
  const bool reduces = collective.kind == Kind::kAllReduce, mixes = gossips(collective.kind);
  const bool adds =
      reduces && (collective.op == ReduceOp::kSum || collective.op == ReduceOp::kMean);
  if (collective.wire != Wire::kUnchanged && !adds && !mixes &&
      collective.kind != Kind::kExchange) {
    throw Error(concat("only a sum, a mean, a mix and an exchange take a wire, not the ",
                       reduces ? name(collective.op) : name(collective.kind)));
  }
  if (mixes) {
    if (collective.step < 0) throw Error(concat("a step is 0 or more, not ", collective.step));
    for (const Buffer& buffer : collective.buffers) {
      if (is_floating(buffer.dtype)) continue;
      throw Error(concat("cannot mix ", name(buffer.dtype), ": cast it to a floating-point type"));
    }
  }
  if (collective.share != 1 && !(reduces && collective.op == ReduceOp::kMean)) {
    throw Error("only the mean takes a share");
  }
  if (collective.norms && !reduces) throw Error("only an all-reduce measures norms");
  if (!reduces) return;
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
  Signature signature{};
  size_t bytes = 0;
  for (const Buffer& buffer : collective.buffers) {
    signature.elements += buffer.count;
    bytes += buffer.count * size_of(buffer.dtype);
  }
  signature.root = collective.root;
  const Plan& plan = choose_plan(collective, bytes, signature);
  signature.sequence = ++sequence_;
  signature.contents = hash_step(collective.contents, collective.device.is_host());
  signature.topology = topology_.fingerprint;
  signature.group = id_;
  signature.buffers = collective.buffers.size();
  signature.kind = collective.kind;
  signature.op = collective.op;
  signature.wire = collective.wire;
  if (!collective.buffers.empty()) signature.dtype = collective.buffers.front().dtype;
  transport_->begin(signature, cancelled);

  const Traffic before = transport_->sent();
  const Clock::time_point start = Clock::now();
  const auto measure = [&](bool failed) {
    meter_->add({Meter::kCollectives, name(collective.kind), static_cast<int64_t>(sequence_), start,
                 transport_->sent() - before, bytes, failed});
  };
  try {
    const double total_weight = follow(collective, plan, bytes);
    measure(false);
    return total_weight;
  } catch (const std::exception& error) {
    measure(true);
    abort(concat("rank ", rank(), " failed in ", describe(signature), ": ", error.what()));
    throw;
  }
}

// A mix also notes its phase in the signature.
const Plan& Group::choose_plan(const Collective& collective, size_t bytes,
                               Signature& signature) const {
  if (topology_.routes.empty()) throw Error("the group has no topology");
  const Route& route = std::prev(topology_.routes.upper_bound(bytes))->second;
  if (collective.kind == Kind::kAllGather) {
    if (route.all_gather) return *route.all_gather;
  } else if (collective.kind == Kind::kBroadcast) {
    const auto found = route.broadcasts.find(collective.root);
    if (found != route.broadcasts.end()) return found->second;
  } else if (gossips(collective.kind)) {
    const Gossip& gossip = collective.kind == Kind::kMix ? topology_.mix : topology_.push;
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

double Group::follow(const Collective& collective, const Plan& plan, size_t bytes) {
  const Plan& all_reduce = topology_.routes.at(0).all_reduce;
  const auto run = [&](const Plan& chosen) {
    if (!collective.device.is_host())
      return gpu_.run(collective, chosen, all_reduce, topology_.nccl);
    return host_.run(collective, chosen, *Queue::open({}));
  };
  if (collective.kind == Kind::kExchange) {
    check_pairing(collective.to, collective.source);
    run(exchange_plan(rank(), collective.to, collective.source));
  } else if (collective.buffers.empty()) {
    return host_.meet(all_reduce, collective.weight);
  } else if (collective.kind == Kind::kAllReduce) {
    return run(plan);
  } else if (gossips(collective.kind)) {
    run(plan);
  } else {
    // A broadcast's root hears from nobody, so it would never notice a rank that disagrees.
    if (collective.kind == Kind::kBroadcast || bytes == 0) host_.meet(all_reduce, 1);
    if (bytes > 0) run(plan);
  }
  return size();
}

// Peers are no part of the signature, because each rank has its own. So all ranks look at all of
// them before any data moves, and find the same fault.
void Group::check_pairing(int64_t to, int64_t source) {
  std::vector<int64_t> peers(2 * size());
  peers[2 * rank()] = to;
  peers[2 * rank() + 1] = source;
  Collective sharing{Kind::kAllReduce, ReduceOp::kSum, 0, 1, 0, {}};
  sharing.buffers.push_back({peers.data(), peers.data(), peers.size(), DType::kInt64});
  host_.run(sharing, topology_.routes.at(0).all_reduce, *Queue::open({}));
  const char* const verbs[] = {" sends to ", " receives from "};
  for (int rank = 0; rank < size(); ++rank) {
    for (int side : {0, 1}) {
      const int64_t peer = peers[2 * rank + side];
      if (peer == kNobody || peer == rank) continue;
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
