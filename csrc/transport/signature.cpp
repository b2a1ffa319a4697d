#include "transport/signature.h"

namespace shoal {
namespace {

// The key of evenly spaced ranks holds the first, the stride and the count, so that an error can
// name them. Any other key is a hash.
constexpr uint32_t kBits = 10, kField = (1 << kBits) - 1, kHashed = 1u << 31;

std::string describe_group(uint32_t key) {
  if (key & kHashed) return concat("the group with the key ", key & ~kHashed);
  const uint32_t first = key & kField, stride = key >> kBits & kField, count = key >> 2 * kBits;
  std::string text = concat(count == 1 ? "rank " : "ranks ", first);
  for (uint32_t i = 1; i < count; ++i) {
    if (i < 3 || i + 1 == count) text += concat(", ", first + i * stride);
    if (i == 3 && count > 4) text += ", ...";
  }
  return text;
}

}  // namespace

uint32_t group_key(const std::vector<int>& members, int size) {
  const uint32_t count = members.size(), first = members[0];
  const uint32_t stride = count == 1 ? 1 : members[1] - members[0];
  bool even = true;
  uint64_t hash = count;
  for (uint32_t i = 0; i < count; ++i) {
    even = even && static_cast<uint32_t>(members[i]) == first + i * stride;
    hash = hash_step(hash, members[i]);
  }
  if (even && first == 0 && stride == 1 && members.size() == static_cast<size_t>(size))
    return kAllRanks;
  if (even && (first | stride | count) <= kField)
    return first | stride << kBits | count << 2 * kBits;
  return hash >> 32 | kHashed;
}

std::string describe(const Signature& signature) {
  std::string text(name(signature.kind));
  if (reduces(signature.kind)) text += concat("(", name(signature.op), ")");
  if (signature.kind == Kind::kBroadcast) text += concat("(root=", signature.root, ")");
  if (signature.kind == Kind::kSend) text += concat("/receive(sender=", signature.root, ")");
  if (gossips(signature.kind)) text += concat("(phase=", signature.root, ")");
  if (signature.buffers > 0) {
    text += concat(" of ", signature.elements, " ", name(signature.dtype), " elements");
  }
  if (signature.buffers > 1) text += concat(" in ", signature.buffers, " arrays");
  if (signature.wire != Wire::kUnchanged) text += concat(" sent as ", name(signature.wire));
  if (signature.group != kAllRanks) text += concat(" among ", describe_group(signature.group));
  return text;
}

std::string describe_mismatch(int rank, const Signature& own, int peer, const Signature& theirs) {
  if (peer < rank) return describe_mismatch(peer, theirs, rank, own);
  const std::string first = describe(own), second = describe(theirs);
  const char* hidden = first != second ? ""
                       : own.contents != theirs.contents
                           ? ", with other shapes, types, devices or variables"
                       : own.topology != theirs.topology ? ", on another topology"
                                                         : ", at another point of its program";
  return concat("ranks disagree on collective ", own.sequence, ": rank ", rank, " called ", first,
                ", but rank ", peer, " called ", second, hidden,
                ". Every rank must call the same collectives in the same order.");
}

}  // namespace shoal
