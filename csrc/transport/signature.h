#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "kernels/types.h"

namespace shoal {

enum class Kind : uint8_t {
  kAllReduce,
  kBroadcast,
  kAllGather,
  kBarrier,
  kMix,
  kPush,
  kExchange,
  kReduceScatter,
  kAllToAll,
  kSend,
  kReceive
};
inline constexpr std::string_view kKindNames[] = {
    "all_reduce", "broadcast",      "all_gather", "barrier", "mix",    "push",
    "exchange",   "reduce_scatter", "all_to_all", "send",    "receive"};

inline std::string_view name(Kind kind) { return kKindNames[static_cast<size_t>(kind)]; }
inline Kind parse_kind(std::string_view text) {
  return parse<Kind>(kKindNames, text, "collective");
}

inline bool gossips(Kind kind) { return kind == Kind::kMix || kind == Kind::kPush; }
inline bool reduces(Kind kind) { return kind == Kind::kAllReduce || kind == Kind::kReduceScatter; }
inline bool transfers(Kind kind) { return kind == Kind::kSend || kind == Kind::kReceive; }

inline uint64_t hash_step(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

// Stands for a list of members, out of `size` ranks, and is the same in every process.
uint32_t group_key(const std::vector<int>& members, int size);
inline constexpr uint32_t kAllRanks = 0;

// The type that floating-point data travels in.
enum class Wire : uint8_t { kUnchanged, kFloat16, kBFloat16 };
inline constexpr std::string_view kWireNames[] = {"unchanged", "float16", "bfloat16"};

inline std::string_view name(Wire wire) { return kWireNames[static_cast<size_t>(wire)]; }
inline Wire parse_wire(std::string_view text) { return parse<Wire>(kWireNames, text, "wire"); }

// What a rank believes the current collective to be. Every message carries one, so ranks that
// disagree get an error and never each other's data.
struct Signature {
  uint64_t sequence;  // counts the collectives of these members from 1
  uint64_t elements;
  uint64_t contents;  // a hash of every buffer's type and shape, and of the caller's label
  uint64_t topology;  // a hash of the schedules in use
  uint32_t group;     // the key of its members
  uint32_t buffers;
  int32_t root;  // or the phase of a gossip graph, or the rank that sends
  Kind kind;
  ReduceOp op;
  DType dtype;  // of the first buffer
  Wire wire;

  bool operator!=(const Signature& other) const {
    return std::memcmp(this, &other, sizeof *this) != 0;
  }
};
static_assert(std::has_unique_object_representations_v<Signature>);

std::string describe(const Signature& signature);

std::string describe_mismatch(int rank, const Signature& own, int peer, const Signature& theirs);

}  // namespace shoal
