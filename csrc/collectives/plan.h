// One rank's part of a proved schedule, as shoal.comm.lowering produces it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace shoal {

// How far a value has come: one rank's own data, a reduction of some ranks' data, or the result.
enum class Form : uint8_t { kRaw, kPartial, kResult };
inline constexpr std::string_view kFormNames[] = {"raw", "partial", "result"};

enum class Place : uint8_t { kPeer, kInput, kOutput, kScratch };
inline constexpr std::string_view kPlaceNames[] = {"peer", "input", "output", "scratch"};

struct Source {
  Place place;
  int index;  // the peer's rank, or the scratch slot that has the value
  Form form;
  double share = 1;  // multiplies the value's weight
};

// Folds the sources in order into a value of one chunk, then stores it, sends it, or both.
struct Action {
  size_t chunk;
  std::vector<Source> sources;
  Form form;
  bool to_output;
  int to_scratch;  // a slot, or -1. With to_output, for a pass whose output is not the bare result.
  std::vector<int> receivers;
};

// Stage s receives what round s - 1 sent, and sends what round s sends, in the order of the chunks.
struct Plan {
  size_t chunks;
  size_t scratch_slots;
  size_t most_messages;     // that any rank writes in the whole plan
  size_t most_to_one_peer;  // that any rank sends to one other in one stage
  std::vector<std::vector<Action>> stages;
  double divisor = 0;  // of a mix's weighted sum; 0 in every other plan
};

}  // namespace shoal
