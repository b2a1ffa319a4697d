// The update of one weight by Keras's SGD and Adam, for the CPU's loops and for XLA. Each rule has
// Keras's operations in Keras's order, so that it gives the same bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace shoal::updates {

enum class Rule : uint8_t { kPlain, kMomentum, kNesterov, kAdam, kAmsgrad };
inline constexpr std::string_view kRuleNames[] = {"plain", "momentum", "nesterov", "adam",
                                                  "amsgrad"};

// A weight's state is the weight itself, and then its slots.
inline constexpr size_t kMostStates = 4;
constexpr size_t states_of(Rule rule) {
  return rule == Rule::kPlain ? 1 : rule == Rule::kAdam ? 3 : rule == Rule::kAmsgrad ? 4 : 2;
}

// In the order of the op's inputs. Adam's `step` is the rate with its bias corrections.
template <class Value>
struct Numbers {
  Value rate, decay, momentum, step, first_share, second_share, epsilon;
};
inline constexpr size_t kNumbers = 7;

// `Math` has sqrt and max.
template <Rule kRule, class Math, class Value>
inline void apply(Value* state, Value gradient, const Numbers<Value>& n, bool decays) {
  Value& weight = state[0];
  if (decays) weight = weight - weight * n.decay * n.rate;
  if constexpr (kRule == Rule::kPlain) {
    weight = weight - gradient * n.rate;
  } else if constexpr (kRule == Rule::kMomentum || kRule == Rule::kNesterov) {
    state[1] = state[1] * n.momentum - gradient * n.rate;
    weight =
        weight + (kRule == Rule::kMomentum ? state[1] : state[1] * n.momentum - gradient * n.rate);
  } else {
    state[1] = state[1] + (gradient - state[1]) * n.first_share;
    state[2] = state[2] + (gradient * gradient - state[2]) * n.second_share;
    if constexpr (kRule == Rule::kAmsgrad) state[3] = Math::max(state[3], state[2]);
    weight = weight - state[1] * n.step / (Math::sqrt(state[states_of(kRule) - 1]) + n.epsilon);
  }
}

// Calls `body` with the rule as a constant.
template <Rule kFirst = Rule::kPlain, class Body>
inline void with_rule(Rule rule, const Body& body) {
  if (rule == kFirst) return body(std::integral_constant<Rule, kFirst>{});
  constexpr auto kNext = static_cast<Rule>(static_cast<int>(kFirst) + 1);
  if constexpr (kFirst != Rule::kAmsgrad) with_rule<kNext>(rule, body);
}

}  // namespace shoal::updates
