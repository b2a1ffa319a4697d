#include "collectives/handover.h"

#include <algorithm>
#include <utility>

namespace shoal {
namespace {

constexpr size_t kGrain = 16;  // pieces start at multiples of this many values, for wide loads

}  // namespace

// A stretch of one buffer, and its place in the fused one.
struct Handover::Piece {
  Buffer part;
  size_t place;
};

Handover::Handover(const Device& device, size_t bytes)
    : bytes_(bytes), fused_(allocate(device, 2 * bytes)) {
  const auto queue = Queue::open(device);
  queue->clear(fused_.get(), bytes);
  queue->finish();
}

bool Handover::handles(const Collective& collective) {
  return collective.kind == Kind::kAllReduce && collective.wire == Wire::kUnchanged &&
         (collective.op == ReduceOp::kSum || collective.op == ReduceOp::kMean) &&
         std::all_of(collective.buffers.begin(), collective.buffers.end(),
                     [](const Buffer& buffer) { return is_floating(buffer.dtype); });
}

void Handover::all_reduce(const Collective& collective, Queue& queue, double total_weight,
                          const Transport::OwnSum& sum) {
  total_weight_ = total_weight;
  for (size_t index = 0; index < kFloatingDTypes; ++index) {
    const auto type = static_cast<DType>(index);
    const size_t room = bytes_ / kernels().reducer(type, collective.op).partial_size;
    std::vector<Piece> pieces;
    size_t length = 0;
    for (const Buffer& buffer : collective.buffers) {
      for (size_t at = 0; buffer.dtype == type && at < buffer.count;) {
        const size_t count = std::min(buffer.count - at, room - length), skip = at * size_of(type);
        pieces.push_back({{static_cast<const std::byte*>(buffer.input) + skip,
                           static_cast<std::byte*>(buffer.output) + skip, count, type},
                          length});
        at += count;
        length += (count + kGrain - 1) / kGrain * kGrain;
        if (length < room) continue;
        reduce_pieces(collective, pieces, std::exchange(length, 0), queue, sum);
        pieces.clear();
      }
    }
    if (length > 0) reduce_pieces(collective, pieces, length, queue, sum);
  }
}

void Handover::reduce_pieces(const Collective& collective, const std::vector<Piece>& pieces,
                             size_t length, Queue& queue, const Transport::OwnSum& sum) {
  const DType type = pieces[0].part.dtype;
  const size_t partial_size = kernels().reducer(type, collective.op).partial_size;
  const auto fused = [&](size_t place) { return fused_.get() + place * partial_size; };
  const auto spare = [&](size_t place) { return fused_.get() + bytes_ + place * size_of(type); };

  if (collective.weight == 0) {  // left out, not multiplied: it may hold NaN
    queue.clear(fused(0), length * partial_size);
  } else {
    for (const auto& [part, place] : pieces) {
      const Operand input = {part.input, false, collective.weight};
      queue.reduce(type, collective.op, {&input, 1, {fused(place)}, part.count, false, 0});
    }
  }
  queue.finish();
  sum(fused(0), length, partial_size == 4 ? DType::kFloat32 : DType::kFloat64);

  const double share = collective.share, divisor = total_weight_ == 0 ? 1 : total_weight_;
  for (const auto& [part, place] : pieces) {
    const Operand total = {fused(place), true, total_weight_};
    void* const result = share == 1 ? part.output : spare(place);
    queue.reduce(type, collective.op, {&total, 1, {result}, part.count, true, divisor});
  }
  if (share != 1) {
    for (const auto& [part, place] : pieces) {
      queue.blend(type, part.output, 1 - share, part.input, share, spare(place), part.count);
    }
  }
  queue.finish();
}

}  // namespace shoal
