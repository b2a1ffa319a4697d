// What the TensorFlow kernels and the XLA kernels share: attributes, types and errors.
#pragma once

#include "collectives/bypass.h"
#include "collectives/group.h"
#include "collectives/store.h"
#include "collectives/through_host.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace shoal {

inline void require(const absl::Status& status) {
  if (!status.ok()) throw Error(std::string(status.message()));
}

// No exception may pass into TensorFlow.
template <class Body>
absl::Status guarded(const Body& body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return absl::FailedPreconditionError(error.what());
  }
}

// A kernel whose Body is free to throw.
template <class Kernel, class Body>
class Guarded : public Kernel {
 public:
  explicit Guarded(tensorflow::OpKernelConstruction* context) : Kernel(context) {
    OP_REQUIRES_OK(context, guarded([&] { body_.emplace(context); }));
  }

  template <class Context>
  void run(Context* context) {
    OP_REQUIRES_OK(context, guarded([&] { body_->run(context); }));
  }

 private:
  std::optional<Body> body_;
};

template <class T>
T attribute(tensorflow::OpKernelConstruction* context, const char* name) {
  T value;
  require(context->GetAttr(name, &value));
  return value;
}

inline std::vector<DType> element_types(tensorflow::OpKernelConstruction* context,
                                        const char* list = "T") {
  std::vector<DType> types;
  for (const auto type : attribute<tensorflow::DataTypeVector>(context, list)) {
    types.push_back(type == tensorflow::DT_HALF     ? DType::kFloat16
                    : type == tensorflow::DT_FLOAT  ? DType::kFloat32
                    : type == tensorflow::DT_DOUBLE ? DType::kFloat64
                                                    : parse_dtype(DataTypeString(type)));
  }
  return types;
}

inline void require_same_shape(const char* verb, const tensorflow::TensorShape& x,
                               const tensorflow::TensorShape& y) {
  if (x == y) return;
  throw Error(concat("cannot ", verb, " shapes ", x.DebugString(), " and ", y.DebugString()));
}

// The ops that need no other rank. `Lists` gives an op's operand(i) with its count(i), its
// number(i), its result(i), and their device. `types` has one type for each tensor of a list.

// Operands: the list x, the list y, a and b.
template <class Lists>
void blend_lists(const Lists& lists, const std::vector<DType>& types) {
  const size_t n = types.size();
  const double a = lists.number(2 * n), b = lists.number(2 * n + 1);
  const auto queue = Queue::open(lists.device);
  for (size_t i = 0; i < n; ++i) {
    queue->blend(types[i], lists.result(i), a, lists.operand(i), b, lists.operand(n + i),
                 lists.count(i));
  }
  queue->flush();
}

// Operands: the list x and the list y. The one result is a vector.
template <class Lists>
void dot_lists(const Lists& lists, const std::vector<DType>& types) {
  const size_t n = types.size();
  const auto queue = Queue::open(lists.device);
  auto* const products = static_cast<double*>(lists.result(0));
  for (size_t i = 0; i < n; ++i) {
    queue->dot(types[i], products + i, lists.operand(i), lists.operand(n + i), lists.count(i));
  }
  queue->flush();
}

// `types` has the operands' types, and then the results'.
template <class Lists>
void cast_lists(const Lists& lists, const std::vector<DType>& types) {
  const size_t n = types.size() / 2;
  const auto queue = Queue::open(lists.device);
  for (size_t i = 0; i < n; ++i) {
    queue->cast(types[n + i], lists.result(i), types[i], lists.operand(i), lists.count(i));
  }
  queue->flush();
}

inline std::vector<DType> cast_types(tensorflow::OpKernelConstruction* context) {
  std::vector<DType> types = element_types(context), results = element_types(context, "R");
  if (results.size() != types.size()) throw Error("a cast has one result for each tensor");
  types.insert(types.end(), results.begin(), results.end());
  return types;
}

// The attributes of a ShoalCommunicate op: a collective on a group, or an access to a store or to a
// bypass. It is trivially copyable, so that XLA can carry it as bytes.
struct Communication {
  enum class Access : uint8_t { kCollective, kPublish, kFetch, kHasMore, kTake, kSwitch };

  Communication() = default;
  explicit Communication(tensorflow::OpKernelConstruction* context)
      : op(parse_reduce_op(attribute<std::string>(context, "reduction"))),
        wire(parse_wire(attribute<std::string>(context, "wire"))),
        root(attribute<int>(context, "root")),
        target(attribute<int>(context, "target")),
        bypass(attribute<int>(context, "bypass")),
        label(attribute<int64_t>(context, "label")) {
    const auto text = attribute<std::string>(context, "kind");
    access = text == "publish"    ? Access::kPublish
             : text == "fetch"    ? Access::kFetch
             : text == "has_more" ? Access::kHasMore
             : text == "take"     ? Access::kTake
             : text == "switch"   ? Access::kSwitch
                                  : Access::kCollective;
    if (access == Access::kCollective) kind = parse_kind(text);
  }

  bool has_results() const { return access != Access::kPublish && kind != Kind::kSend; }

  // To which the caller adds the buffers.
  Collective empty_call(const Device& device = {}) const {
    Collective call{kind, op, root, 1, label, {}, wire};
    call.device = device;
    if (call.has_blocks()) call.size = size != 0 ? size : Group::registry().find(target)->size();
    return call;
  }

  // An op's results after its list.
  struct Answers {
    double* number;  // a collective's total weight, or the version of a publish or a fetch
    double* norms;
    double* sequence;
  };

  // `numbers` is a fetch's peer and coefficients, a publish's version, or what the collective
  // takes. A third number of a collective asks for its two norms, unless it is 0. A fourth is the
  // sequence number of the collective whose gradient this is, on which the ranks must agree.
  void run(Collective& call, const double* numbers, size_t count, const Answers& answers,
           const Cancelled& stop) const {
    if (call.buffers.empty()) call.device = {};  // a barrier, which matches one from NumPy
    answers.norms[0] = answers.norms[1] = *answers.sequence = 0;
    if (access == Access::kSwitch) {
      require_numbers(count, 1);
      Bypass::set_switch((*answers.number = numbers[0]) != 0);
      return;
    }
    if (bypass >= 0 && run_bypassing(call, numbers, count, answers, stop)) return;
    if (access == Access::kCollective) {
      if (count == 4 && numbers[3] == kBypassed) {
        throw Error("an all-reduce that bypasses stragglers has no gradient: use shoal.all_reduce");
      }
      if (count == 4) call.contents = hash_step(call.contents, numbers[--count]);
      if (count == 3 && numbers[--count] != 0) call.norms = answers.norms;
      call.set_numbers(numbers, count);
      uint64_t sequence;
      call.sequence = &sequence;
      *answers.number = Group::registry().find(target)->run(call, stop);
      *answers.sequence = sequence;
      return;
    }
    require_numbers(count, access == Access::kFetch ? 3 : 1);
    const std::shared_ptr<Store> store = Store::registry().find(target);
    *answers.number = through_host(call, store->mirror, [&](const Collective& values) -> double {
      if (access == Access::kFetch) {
        return store->fetch(values, whole_number(numbers[0], "a rank"), numbers[1], numbers[2],
                            stop);
      }
      store->publish(values, whole_number(numbers[0], "a version"), stop);
      return numbers[0];
    });
  }

  // False if the call is to be an ordinary collective.
  bool run_bypassing(Collective& call, const double* numbers, size_t count, const Answers& answers,
                     const Cancelled& stop) const {
    const std::shared_ptr<Bypass> series = Bypass::registry().find(bypass);
    if (series->is_ordinary()) return false;
    call.set_numbers(numbers, count);
    *answers.number = through_host(call, series->mirror, [&](const Collective& values) {
      if (access == Access::kHasMore) return series->has_more(stop) ? 0 : Bypass::kNoResult;
      return access == Access::kTake ? series->take(values, stop) : series->offer(values, stop);
    });
    *answers.sequence = kBypassed;
    return true;
  }

  static constexpr double kBypassed = -1;  // in place of a sequence number

  Access access = Access::kCollective;
  Kind kind = Kind::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  Wire wire = Wire::kUnchanged;
  int root = 0;
  int target = 0;
  int bypass = -1;  // the id of the one that takes this all-reduce
  int size = 0;     // of the group, if XLA has fixed the results' shapes by it
  uint64_t label = 0;
};

}  // namespace shoal
