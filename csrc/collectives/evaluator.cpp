#include "collectives/evaluator.h"

#include <algorithm>

namespace shoal {
namespace {

// Data of this size does not stay in a core's share of the last-level cache.
constexpr size_t kStreamingBytes = 16 << 20;

template <class Byte>
Byte* advanced(Byte* data, size_t bytes) {
  return data ? data + bytes : nullptr;
}

const std::byte* bytes_of(const void* data) { return static_cast<const std::byte*>(data); }

}  // namespace

void Evaluator::run(const Action& action, const Pass& pass, size_t begin, size_t end,
                    Targets targets, double weight) {
  if (begin == end) return;
  cut(pass, begin, end);
  const bool copy = is_copy(action), direct = action.to_output && !pass.converts();
  const bool delivers = action.to_output && pass.converts();
  std::byte* value = targets.sent ? targets.sent : targets.kept;
  if (pass.wire) round_input(action, pass, copy && value ? value : spares[0]);
  if (delivers && !value && !copy) value = targets.kept = spares[0];

  const size_t size = pass.value_size(action.form);
  for (const Piece& piece : pieces_) {
    std::byte* const local = direct ? piece.output : advanced(targets.kept, piece.at * size);
    std::byte* const sent = advanced(targets.sent, piece.at * size);
    if (sent || local)
      fold(action, pass, piece, {sent ? sent : local, sent ? local : nullptr}, weight);
  }
  if (delivers) deliver(pass, value ? value : operands[0].data);
  pass.queue.finish();
}

void Evaluator::measure(const Pass& pass, size_t begin, size_t end, Place place) {
  cut(pass, begin, end);
  for (const Piece& piece : pieces_) {
    const std::byte* const data = place == Place::kInput ? piece.input : piece.output;
    double norm;
    pass.queue.dot(pass.type, &norm, data, data, piece.count);
    pass.norms[place == Place::kOutput] += norm;
  }
}

void Evaluator::cut(const Pass& pass, size_t begin, size_t end) {
  pieces_.clear();
  auto extent = std::partition_point(pass.extents.begin(), pass.extents.end(),
                                     [&](const Extent& e) { return e.end <= begin; });
  for (size_t at = begin; at < end; at += pieces_.back().count, ++extent) {
    const size_t start = extent == pass.extents.begin() ? 0 : extent[-1].end;
    const size_t offset = (at - start) * size_of(pass.type);
    pieces_.push_back({extent->input + offset, advanced(extent->output, offset), at - begin,
                       std::min(end, extent->end) - at});
  }
}

void Evaluator::round_input(const Action& action, const Pass& pass, std::byte* rounded) {
  for (size_t i = 0; i < operands.size(); ++i) {
    if (action.sources[i].place != Place::kInput) continue;
    for (const Piece& piece : pieces_) {
      pass.queue.cast(*pass.wire, rounded + piece.at * size_of(*pass.wire), pass.type, piece.input,
                      piece.count);
    }
    pass.queue.flush();
    operands[i].data = rounded;
  }
}

void Evaluator::fold(const Action& action, const Pass& pass, const Piece& piece,
                     std::byte* const (&results)[2], double weight) {
  const bool copy = is_copy(action);
  contributors_.clear();
  for (size_t i = 0; i < operands.size(); ++i) {
    // An input of weight zero is left out, not multiplied: it may hold NaN.
    if (!copy && operands[i].weight == 0) continue;
    const Source& source = action.sources[i];
    Operand& operand = contributors_.emplace_back(operands[i]);
    operand.data = advanced(bytes_of(operand.data), piece.at * pass.value_size(source.form));
    if (!operand.data) operand.data = source.place == Place::kInput ? piece.input : piece.output;
  }
  if (!copy && !contributors_.empty()) {
    return pass.queue.reduce(pass.wire.value_or(pass.type), *pass.op,
                             {contributors_.data(),
                              contributors_.size(),
                              {results[0], results[1]},
                              piece.count,
                              action.form == Form::kResult || pass.wire,
                              divisor != 0 ? divisor : weight});
  }
  const size_t bytes = piece.count * pass.value_size(action.form);
  // A reduction in place has only just read its output.
  const bool cold = pass.extents.back().end * size_of(pass.type) >= kStreamingBytes &&
                    !(pass.op && piece.output == piece.input);
  for (std::byte* result : results) {
    if (!result) continue;
    if (!copy) {
      pass.queue.clear(result, bytes);
    } else if (cold && result == piece.output) {
      pass.queue.stream(result, contributors_[0].data, bytes);
    } else {
      pass.queue.copy(result, contributors_[0].data, bytes);
    }
  }
}

// A cast or a blend on the way to the output, while the segment is still in the cache.
void Evaluator::deliver(const Pass& pass, const void* value) {
  Queue& queue = pass.queue;
  queue.flush();
  const bool is_change = divisor != 0;
  if (!is_change && pass.share == 1) {
    for (const Piece& piece : pieces_) {
      queue.cast(pass.type, piece.output, *pass.wire,
                 bytes_of(value) + piece.at * size_of(*pass.wire), piece.count);
    }
    return;
  }
  if (pass.wire) {
    queue.cast(pass.type, spares[1], *pass.wire, value, pieces_.back().at + pieces_.back().count);
    value = spares[1];
  }
  for (const Piece& piece : pieces_) {
    queue.blend(pass.type, piece.output, is_change ? 1 : 1 - pass.share, piece.input, pass.share,
                bytes_of(value) + piece.at * size_of(pass.type), piece.count);
  }
}

}  // namespace shoal
