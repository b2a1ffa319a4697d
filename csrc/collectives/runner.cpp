#include "collectives/runner.h"

namespace shoal {
namespace {

// Chunks start on cache lines of the data, so that each rank reduces whole lines.
size_t chunk_length(size_t elements, size_t element_size, const Plan& plan) {
  const size_t grain = 64 / element_size;
  return ((elements + plan.chunks - 1) / plan.chunks + grain - 1) / grain * grain;
}

// Types of 16 bits keep their own.
std::optional<DType> wire_type(DType type, Wire wire) {
  if (wire == Wire::kUnchanged || !is_floating(type)) return std::nullopt;
  if (size_of(type) == 2) return type;
  return wire == Wire::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

}  // namespace

double Runner::run(const Collective& collective, const Plan& plan, Queue& queue) {
  if (collective.kind != Kind::kBroadcast && collective.kind != Kind::kAllGather) {
    return run_by_type(collective, plan, queue);
  }
  move(collective, plan, queue);
  return size_;
}

double Runner::meet(const Plan& all_reduce, double weight) {
  extents_.clear();
  return executor_.run(all_reduce,
                       {*Queue::open({}), extents_, 0, DType::kUInt8, ReduceOp::kSum, weight});
}

// One pass for each type in the list.
double Runner::run_by_type(const Collective& collective, const Plan& plan, Queue& queue) {
  std::optional<ReduceOp> op;
  if (collective.kind == Kind::kAllReduce) op = collective.op;
  if (gossips(collective.kind)) op = ReduceOp::kMean;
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
    total_weight = executor_.run(
        plan, {queue, extents_, chunk_length(end, size_of(first.dtype), plan), first.dtype, op,
               collective.weight, wire_type(first.dtype, collective.wire), collective.share,
               collective.norms});
  }
  return total_weight;
}

// One pass over the bytes of the whole list. In an all-gather, chunk r is rank r's list.
void Runner::move(const Collective& collective, const Plan& plan, Queue& queue) {
  const size_t blocks = collective.kind == Kind::kAllGather ? size_ : 1;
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
  executor_.run(plan, {queue, extents_, length, DType::kUInt8, std::nullopt, 1});
}

}  // namespace shoal
