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
  if (reduces(collective.kind) || gossips(collective.kind) || collective.kind == Kind::kExchange) {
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
  if (reduces(collective.kind)) op = collective.op;
  if (gossips(collective.kind)) op = ReduceOp::kMean;
  double total_weight = 0;
  uint32_t types_done = 0;
  for (const Buffer& first : collective.buffers) {
    const uint32_t type = 1u << static_cast<int>(first.dtype);
    if (types_done & type) continue;
    types_done |= type;
    const size_t end = lay_out(collective, first.dtype);
    const size_t length =
        collective.has_blocks() ? end / size_ : chunk_length(end, size_of(first.dtype), plan);
    total_weight = executor_.run(
        plan, {queue, extents_, length, first.dtype, op, collective.weight,
               wire_type(first.dtype, collective.wire), collective.share, collective.norms});
  }
  return total_weight;
}

// One pass over the bytes of the whole list.
void Runner::move(const Collective& collective, const Plan& plan, Queue& queue) {
  const size_t end = lay_out(collective, std::nullopt);
  const size_t length = collective.has_blocks() ? end / size_ : chunk_length(end, 1, plan);
  executor_.run(plan, {queue, extents_, length, DType::kUInt8, std::nullopt, 1});
}

// Lays the buffers of one type end to end, or else all as bytes, and returns their length. Where
// there are blocks, chunk r is block r of every buffer.
size_t Runner::lay_out(const Collective& collective, std::optional<DType> type) {
  const size_t blocks = collective.has_blocks() ? size_ : 1;
  const bool one_input = collective.kind == Kind::kAllGather;
  const bool one_output = collective.kind == Kind::kReduceScatter;
  extents_.clear();
  size_t end = 0;
  for (size_t block = 0; block < blocks; ++block) {
    for (const Buffer& buffer : collective.buffers) {
      if (buffer.count == 0 || buffer.dtype != type.value_or(buffer.dtype)) continue;
      const size_t count = one_input || blocks == 1 ? buffer.count : buffer.count / blocks;
      const size_t bytes = count * size_of(buffer.dtype);
      auto* const output = static_cast<std::byte*>(buffer.output);
      extents_.push_back(
          {static_cast<const std::byte*>(buffer.input) + (one_input ? 0 : block * bytes),
           output + (one_output ? 0 : block * bytes), end += type ? count : bytes});
    }
  }
  return end;
}

}  // namespace shoal
