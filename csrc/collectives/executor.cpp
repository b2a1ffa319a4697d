#include "collectives/executor.h"

#include <algorithm>

namespace shoal {
namespace {

constexpr size_t kGrain = 64;  // segment lengths are multiples of this many elements
constexpr size_t kLargestValue = 16;

size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// Why no rank can wait for ever. In one tick, every segment under way runs at most one stage, and a
// message sent in one tick is read `lag` ticks later. A message lives no longer than its segment,
// and in that time its writer runs each stage at most `depth` times. With room for all those
// messages, a rank waits only for what the others do in earlier ticks. One more covers the space
// lost where a ring wraps.
size_t message_room(const Limits& limits, const Plan& plan, size_t depth) {
  const size_t share = limits.staging_bytes / (depth * plan.most_messages + 1);
  return share > limits.message_overhead ? share - limits.message_overhead : 0;
}

}  // namespace

Executor::Executor(Transport& transport, const Device& device)
    : transport_(transport), limits_(transport.limits()), device_(device) {}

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
  const size_t wanted = limits_.segment_bytes / value_size;
  const size_t span = (plan.stages.size() - 1) * limits_.lag + 1;
  size_t depth = chunk_length <= wanted ? 1 : std::min(span, limits_.depth);
  const auto fitting = [&] { return message_room(limits_, plan, depth) / value_size; };
  while (depth > 1 &&
         ((limits_.lag + 1) * depth * plan.most_to_one_peer > limits_.messages_per_peer ||
          fitting() < wanted / 4)) {
    --depth;
  }
  size_t length = std::min(wanted, fitting());
  if (length > kGrain) length -= length % kGrain;
  return {span, divide_up(span, depth), depth, length};
}

void Executor::make_room(const Plan& plan, const Pass& pass, const Pipeline& pipeline,
                         size_t value_size) {
  const size_t slots = pipeline.depth * plan.scratch_slots;
  const size_t length = divide_up(pipeline.segment_length, kGrain) * kGrain;
  const size_t spare_bytes = pass.converts() ? length * size_of(pass.type) : 0;
  slot_bytes_ = length * value_size;
  if (const size_t bytes = slots * slot_bytes_ + 2 * spare_bytes; bytes > memory_bytes_) {
    memory_ = allocate(device_, bytes);
    memory_bytes_ = bytes;
  }
  scratch_weights_.resize(slots);
  evaluator_.spares[0] = scratch(slots);
  evaluator_.spares[1] = scratch(slots) + spare_bytes;
}

void Executor::find_ends(const Plan& plan) {
  ends_.assign(plan.chunks, {});
  for (const std::vector<Action>& stage : plan.stages) {
    for (const Action& action : stage) {
      auto& [first, last] = ends_[action.chunk];
      if (!first) first = &action;
      if (action.to_output) last = &action;
    }
  }
}

double Executor::run(const Plan& plan, const Pass& pass) {
  const size_t widest = pass.value_size(Form::kPartial);
  const Pipeline chosen = pipeline(plan, pass.chunk_length, widest);
  const auto [span, stride, depth, length] = chosen;
  make_room(plan, pass, chosen, widest);
  evaluator_.divisor = plan.divisor;
  if (pass.norms) find_ends(plan);
  const size_t total = pass.extents.empty() ? 0 : pass.extents.back().end;
  const size_t segments = std::max<size_t>(1, divide_up(pass.chunk_length, length));
  for (size_t tick = 0, oldest = 0; oldest < segments; ++tick) {
    // Newest first: its messages are then on their way while this rank works on the older ones.
    for (size_t segment = std::min(tick / stride + 1, segments); segment-- > oldest;) {
      const uint32_t age = tick - segment * stride, lag = limits_.lag;
      if (age % lag != 0) continue;
      transport_.turn_to(segment);
      const size_t offset = segment * length;
      const size_t limit = std::min(offset + length, pass.chunk_length);
      for (const Action& action : plan.stages[age / lag]) {
        const size_t start = action.chunk * pass.chunk_length;
        const size_t begin = std::min(start + offset, total), end = std::min(start + limit, total);
        // The first segment of the first chunk runs even when it is empty, to carry the signature
        // and the weight between all ranks.
        const bool first = segment == 0 && action.chunk == 0;
        if (begin == end && !first) continue;
        if (pass.norms && &action == ends_[action.chunk].first) {
          evaluator_.measure(pass, begin, end, Place::kInput);
        }
        const double weight = act(action, pass, begin, end, segment % depth * plan.scratch_slots);
        if (pass.norms && &action == ends_[action.chunk].second) {
          evaluator_.measure(pass, begin, end, Place::kOutput);
        }
        if (first && action.to_output) total_weight_ = weight;
      }
    }
    if (tick - oldest * stride + 1 == span) ++oldest;
  }
  transport_.flush();
  return total_weight_;
}

double Executor::act(const Action& action, const Pass& pass, size_t begin, size_t end,
                     size_t first_slot) {
  const size_t result_size = pass.value_size(action.form);
  const bool sends = !action.receivers.empty();
  const Source* reused = nullptr;  // whose message the value can be sent on in
  std::byte* staging = nullptr;
  double weight = 0;
  evaluator_.operands.clear();
  for (const Source& source : action.sources) {
    Operand operand = {nullptr, source.form == Form::kPartial && !pass.wire, pass.weight};
    if (source.place == Place::kPeer) {
      const Message message = transport_.receive(source.index);
      operand.data = message.data;
      operand.weight = message.weight;
      if (sends && !reused && (message.exclusive || is_copy(action)) &&
          pass.value_size(source.form) == result_size) {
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
      operand.weight -= evaluator_.divisor;  // which leaves a mix with its change
    }
    weight += operand.weight;
    evaluator_.operands.push_back(operand);
  }

  const size_t bytes = (end - begin) * result_size;
  if (sends && !reused) staging = transport_.reserve(action.receivers, bytes);
  std::byte* kept = nullptr;
  if (action.to_scratch >= 0) {
    kept = scratch(first_slot + action.to_scratch);
    scratch_weights_[first_slot + action.to_scratch] = weight;
  }

  evaluator_.run(action, pass, begin, end, {staging, kept}, weight);

  if (reused) transport_.forward(reused->index, action.receivers, bytes, weight);
  if (sends && !reused) transport_.send(action.receivers, bytes, weight);
  for (const Source& source : action.sources) {
    if (source.place == Place::kPeer && &source != reused) transport_.release(source.index);
  }
  return weight;
}

}  // namespace shoal
