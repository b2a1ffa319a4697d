#include "transport/signature.h"

namespace shoal {

std::string describe(const Signature& signature) {
  std::string text(name(signature.kind));
  if (signature.kind == Kind::kAllReduce) text += concat("(", name(signature.op), ")");
  if (signature.kind == Kind::kBroadcast) text += concat("(root=", signature.root, ")");
  if (gossips(signature.kind)) text += concat("(phase=", signature.root, ")");
  if (signature.buffers > 0) {
    text += concat(" of ", signature.elements, " ", name(signature.dtype), " elements");
  }
  if (signature.buffers > 1) text += concat(" in ", signature.buffers, " arrays");
  if (signature.wire != Wire::kUnchanged) text += concat(" sent as ", name(signature.wire));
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
