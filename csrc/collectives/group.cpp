#include "collectives/group.h"

namespace shoal {
namespace {

// Within these, a weighted sum of 16-bit values neither overflows nor underflows its partial type.
constexpr double kLeastWeight = 1e-12, kGreatestWeight = 1e12;

// Chunks start on cache lines of the data, so that each rank reduces whole lines.
size_t chunk_length(size_t elements, size_t element_size, const Plan& plan) {
  const size_t grain = 64 / element_size;
  return ((elements + plan.chunks - 1) / plan.chunks + grain - 1) / grain * grain;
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
    : id_(id), transport_(std::move(transport)), executor_(*transport_) {}

Registry<Group>& Group::registry() {
  static Registry<Group> groups;
  return groups;
}

void Group::set_topology(Topology topology, const Cancelled& cancelled) {
  if (topology.routes.count(0) == 0) throw Error("a topology needs a route from 0 bytes up");
  for (const auto& [least_bytes, route] : topology.routes) {
    executor_.check(route.all_reduce);
    if (route.all_gather) executor_.check(*route.all_gather);
    for (const auto& [root, plan] : route.broadcasts) executor_.check(plan);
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
  if (collective.kind != Kind::kAllReduce) return;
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
  if (topology_.routes.empty()) throw Error("the group has no topology");
  const Route& route = std::prev(topology_.routes.upper_bound(bytes))->second;
  const Plan* plan = &route.all_reduce;
  if (collective.kind == Kind::kAllGather) {
    plan = route.all_gather ? &*route.all_gather : nullptr;
  } else if (collective.kind == Kind::kBroadcast) {
    const auto found = route.broadcasts.find(collective.root);
    plan = found == route.broadcasts.end() ? nullptr : &found->second;
  }
  if (!plan) throw Error(concat("this ", name(collective.kind), " has not been planned"));

  signature.sequence = ++sequence_;
  signature.contents = collective.contents;
  signature.topology = topology_.fingerprint;
  signature.group = id_;
  signature.buffers = collective.buffers.size();
  signature.root = collective.root;
  signature.kind = collective.kind;
  signature.op = collective.op;
  if (!collective.buffers.empty()) signature.dtype = collective.buffers.front().dtype;
  transport_->begin(signature, cancelled);

  try {
    if (collective.buffers.empty()) return meet(collective.weight);
    if (collective.kind == Kind::kAllReduce) return reduce(collective, route);
    // A broadcast's root hears from nobody, so it would never notice a rank that disagrees.
    if (collective.kind == Kind::kBroadcast || bytes == 0) meet(1);
    if (bytes > 0) move(collective, *plan);
    return size();
  } catch (const std::exception& error) {
    abort(concat("rank ", rank(), " failed in ", describe(signature), ": ", error.what()));
    throw;
  }
}

// An all-reduce of nothing: it returns once every rank has begun the same collective.
double Group::meet(double weight) {
  extents_.clear();
  const Reducer& reducer = kernels().reducer(DType::kUInt8, ReduceOp::kSum);
  return executor_.run(topology_.routes.at(0).all_reduce, {extents_, 0, 1, &reducer, weight});
}

// One pass for each type in the list.
double Group::reduce(const Collective& collective, const Route& route) {
  const KeepSubnormals keep;
  double total_weight = 0;
  uint32_t types_done = 0;
  for (const Buffer& first : collective.buffers) {
    const uint32_t type = 1u << static_cast<int>(first.dtype);
    if (types_done & type) continue;
    types_done |= type;
    extents_.clear();
    size_t end = 0;
    for (const Buffer& buffer : collective.buffers) {
      if (buffer.dtype != first.dtype || buffer.count == 0) continue;
      extents_.push_back({static_cast<const std::byte*>(buffer.input),
                          static_cast<std::byte*>(buffer.output), end += buffer.count});
    }
    const size_t element_size = size_of(first.dtype);
    total_weight =
        executor_.run(route.all_reduce,
                      {extents_, chunk_length(end, element_size, route.all_reduce), element_size,
                       &kernels().reducer(first.dtype, collective.op), collective.weight});
  }
  return total_weight;
}

// One pass over the bytes of the whole list. In an all-gather, chunk r is rank r's list.
void Group::move(const Collective& collective, const Plan& plan) {
  const size_t blocks = collective.kind == Kind::kAllGather ? size() : 1;
  extents_.clear();
  size_t end = 0;
  for (size_t block = 0; block < blocks; ++block) {
    for (const Buffer& buffer : collective.buffers) {
      const size_t bytes = buffer.count * size_of(buffer.dtype);
      if (bytes == 0) continue;
      extents_.push_back({static_cast<const std::byte*>(buffer.input),
                          static_cast<std::byte*>(buffer.output) + block * bytes, end += bytes});
    }
  }
  const size_t length =
      collective.kind == Kind::kAllGather ? end / blocks : chunk_length(end, 1, plan);
  executor_.run(plan, {extents_, length, 1, nullptr, 1});
}

}  // namespace shoal
