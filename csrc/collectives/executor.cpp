#include "collectives/executor.h"

#include <algorithm>
#include <cstring>

namespace shoal {
namespace {

constexpr size_t kMaxDepth = 4;
constexpr size_t kGrain = 64;  // segment lengths are multiples of this many elements
constexpr size_t kLargestValue = 16;

size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

size_t value_size(const Pass& pass, Form form) {
  if (pass.wire) return size_of(*pass.wire);
  return form == Form::kPartial ? pass.reducer->partial_size : size_of(pass.type);
}

// Why no rank can wait for ever. In one tick, every segment under way runs one stage, and a message
// sent in one tick is read in the next. A message lives no longer than its segment, and in that
// time its writer runs each stage at most `depth` times. With room for all those messages, a rank
// waits only for what the others do in earlier ticks. One more covers the space lost where a ring
// wraps.
size_t message_room(const Limits& limits, const Plan& plan, size_t depth) {
  const size_t share = limits.staging_bytes / (depth * plan.most_messages + 1);
  return share > kMessageOverhead ? share - kMessageOverhead : 0;
}

bool is_copy(const Action& action) {
  return action.sources.size() == 1 && action.sources[0].form == action.form;
}

}  // namespace

Executor::Executor(Transport& transport) : transport_(transport), limits_(transport.limits()) {}

void Executor::check(const Plan& plan) const {
  if (2 * plan.most_to_one_peer > limits_.messages_per_peer) {
    throw Error(concat("a round sends ", plan.most_to_one_peer,
                       " chunks from one rank to another, and the limit is ",
                       limits_.messages_per_peer / 2, ": use fewer chunks or more rounds"));
  }
  if (message_room(limits_, plan, 1) < kLargestValue) {
    throw Error(concat("a rank sends ", plan.most_messages,
                       " messages in one schedule, too many for ", limits_.staging_bytes,
                       " bytes of staging: use fewer chunks"));
  }
}

Executor::Pipeline Executor::pipeline(const Plan& plan, size_t chunk_length,
                                      size_t value_size) const {
  const size_t stages = plan.stages.size();
  const size_t wanted = limits_.segment_bytes / value_size;
  size_t depth = chunk_length <= wanted ? 1 : std::min(stages, kMaxDepth);
  const auto fitting = [&] { return message_room(limits_, plan, depth) / value_size; };
  while (depth > 1 && (2 * depth * plan.most_to_one_peer > limits_.messages_per_peer ||
                       fitting() < wanted / 4)) {
    --depth;
  }
  size_t length = std::min(wanted, fitting());
  if (length > kGrain) length -= length % kGrain;
  return {divide_up(stages, depth), depth, length};
}

double Executor::run(const Plan& plan, const Pass& pass) {
  const size_t widest = value_size(pass, pass.reducer ? Form::kPartial : Form::kRaw);
  const auto [stride, depth, length] = pipeline(plan, pass.chunk_length, widest);
  if (const size_t slots = depth * plan.scratch_slots) {
    slot_lines_ = divide_up(length * widest, sizeof(Line));
    scratch_.resize(std::max(scratch_.size(), slots * slot_lines_));
    scratch_weights_.resize(slots);
  }
  divisor_ = plan.divisor;
  if (pass.converts()) {
    const size_t lines = divide_up(length * size_of(pass.type), sizeof(Line));
    for (auto* spare : {&value_, &widened_}) spare->resize(std::max(spare->size(), lines));
  }
  const size_t total = pass.extents.empty() ? 0 : pass.extents.back().end;
  const size_t stages = plan.stages.size();
  const size_t segments = std::max<size_t>(1, divide_up(pass.chunk_length, length));
  for (size_t tick = 0, oldest = 0; oldest < segments; ++tick) {
    // Newest first: its messages are then on their way while this rank works on the older ones.
    for (size_t segment = std::min(tick / stride + 1, segments); segment-- > oldest;) {
      const size_t offset = segment * length;
      const size_t limit = std::min(offset + length, pass.chunk_length);
      for (const Action& action : plan.stages[tick - segment * stride]) {
        const size_t start = action.chunk * pass.chunk_length;
        const size_t begin = std::min(start + offset, total), end = std::min(start + limit, total);
        // The first segment of the first chunk runs even when it is empty, to carry the signature
        // and the weight between all ranks.
        const bool first = segment == 0 && action.chunk == 0;
        if (begin == end && !first) continue;
        const double weight = act(action, pass, begin, end, segment % depth * plan.scratch_slots);
        if (first && action.to_output) total_weight_ = weight;
      }
    }
    if (tick - oldest * stride + 1 == stages) ++oldest;
  }
  return total_weight_;
}

double Executor::act(const Action& action, const Pass& pass, size_t begin, size_t end,
                     size_t first_slot) {
  const size_t result_size = value_size(pass, action.form);
  const bool sends = !action.receivers.empty();
  const Source* reused = nullptr;  // whose message the value can be sent on in
  std::byte* staging = nullptr;
  double weight = 0;
  operands_.clear();
  for (const Source& source : action.sources) {
    Operand operand = {nullptr, source.form == Form::kPartial && !pass.wire, pass.weight};
    if (source.place == Place::kPeer) {
      const Message message = transport_.receive(source.index);
      operand.data = message.data;
      operand.weight = message.weight;
      if (sends && !reused && (message.exclusive || is_copy(action)) &&
          value_size(pass, source.form) == result_size) {
        reused = &source;
        staging = message.data;
      }
    } else if (source.place == Place::kScratch ||
               (source.place == Place::kOutput && pass.converts())) {
      operand.data = scratch(first_slot + source.index);
      operand.weight = scratch_weights_[first_slot + source.index];
    } else if (source.place == Place::kOutput) {
      operand.weight = total_weight_;
    }
    operand.weight *= source.share;
    if (pass.wire && action.to_output && source.place == Place::kInput) {
      operand.weight -= divisor_;  // which leaves a mix with its change
    }
    weight += operand.weight;
    operands_.push_back(operand);
  }

  const size_t bytes = (end - begin) * result_size;
  if (sends && !reused) staging = transport_.reserve(bytes);
  std::byte* kept = nullptr;
  if (action.to_scratch >= 0) {
    kept = scratch(first_slot + action.to_scratch);
    scratch_weights_[first_slot + action.to_scratch] = weight;
  }

  auto extent = std::partition_point(pass.extents.begin(), pass.extents.end(),
                                     [&](const Extent& e) { return e.end <= begin; });
  for (size_t at = begin; at < end; ++extent) {
    const size_t count = std::min(end, extent->end) - at;
    const size_t start = extent == pass.extents.begin() ? 0 : extent[-1].end;
    const size_t offset = (at - start) * size_of(pass.type);
    const Extent here = {extent->input + offset, extent->output + offset, at + count};
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Place place = action.sources[i].place;
      if (place == Place::kInput) operands_[i].data = here.input;
      if (place == Place::kOutput && !pass.converts()) operands_[i].data = here.output;
    }
    const size_t done = (at - begin) * result_size;
    std::byte* const local =
        action.to_output && !pass.converts() ? here.output : (kept ? kept + done : nullptr);
    std::byte* const sent = staging ? staging + done : nullptr;
    std::byte* const results[] = {sent ? sent : local, sent ? local : nullptr};
    if (pass.converts()) {
      convert(action, pass, here, results, count, weight);
    } else {
      compute(action, pass, results, count, weight);
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      operands_[i].data = static_cast<const std::byte*>(operands_[i].data) +
                          count * value_size(pass, action.sources[i].form);
    }
    at += count;
  }

  if (reused) transport_.forward(reused->index, action.receivers, bytes, weight);
  if (sends && !reused) transport_.send(action.receivers, weight);
  for (const Source& source : action.sources) {
    if (source.place == Place::kPeer && &source != reused) transport_.release(source.index);
  }
  return weight;
}

// compute(), with a cast on the way from the input, and a cast or a blend on the way to the output.
// Each works on one segment, which is still in the cache.
void Executor::convert(const Action& action, const Pass& pass, const Extent& at,
                       std::byte* const (&results)[2], size_t count, double weight) {
  const bool copy = is_copy(action);
  std::byte* const spare = value_.front().bytes;
  for (size_t i = 0; pass.wire && i < operands_.size(); ++i) {
    if (action.sources[i].place != Place::kInput) continue;
    std::byte* const rounded = copy && results[0] ? results[0] : spare;
    cast(*pass.wire, rounded, pass.type, at.input, count);
    operands_[i].data = rounded;
  }
  std::byte* const result = results[0] || copy || !action.to_output ? results[0] : spare;
  compute(action, pass, {result, results[1]}, count, weight);
  if (!action.to_output) return;

  const void* value = result ? result : operands_[0].data;
  const bool is_change = divisor_ != 0;
  if (pass.wire) {
    if (!is_change && pass.share == 1) return cast(pass.type, at.output, *pass.wire, value, count);
    cast(pass.type, widened_.data(), *pass.wire, value, count);
    value = widened_.data();
  }
  blend(pass.type, at.output, is_change ? 1 : 1 - pass.share, at.input, pass.share, value, count);
}

void Executor::compute(const Action& action, const Pass& pass, std::byte* const (&results)[2],
                       size_t count, double weight) {
  if (results[0] == nullptr) return;  // the schedule never uses this value
  const bool copy = is_copy(action);
  if (!copy) {
    // An input of weight zero is left out, not multiplied: it may hold NaN.
    contributors_.clear();
    for (const Operand& operand : operands_) {
      if (operand.weight != 0) contributors_.push_back(operand);
    }
    if (!contributors_.empty()) {
      return pass.reducer->run({contributors_.data(),
                                contributors_.size(),
                                {results[0], results[1]},
                                count,
                                action.form == Form::kResult || pass.wire,
                                divisor_ != 0 ? divisor_ : weight});
    }
  }
  const size_t bytes = count * value_size(pass, action.form);
  for (std::byte* result : results) {
    if (result == nullptr) continue;
    if (!copy) {
      std::memset(result, 0, bytes);
    } else if (result != operands_[0].data) {
      std::memcpy(result, operands_[0].data, bytes);
    }
  }
}

}  // namespace shoal
