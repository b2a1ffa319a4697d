// What the TensorFlow kernels and the XLA kernels share: attributes, types and errors.
#pragma once

#include "collectives/group.h"
#include "collectives/store.h"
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

inline std::vector<DType> element_types(tensorflow::OpKernelConstruction* context) {
  std::vector<DType> types;
  for (const auto type : attribute<tensorflow::DataTypeVector>(context, "T")) {
    types.push_back(type == tensorflow::DT_HALF     ? DType::kFloat16
                    : type == tensorflow::DT_FLOAT  ? DType::kFloat32
                    : type == tensorflow::DT_DOUBLE ? DType::kFloat64
                                                    : parse_dtype(DataTypeString(type)));
  }
  return types;
}

inline void require_blendable(const tensorflow::TensorShape& x, const tensorflow::TensorShape& y) {
  if (x != y)
    throw Error(concat("cannot blend shapes ", x.DebugString(), " and ", y.DebugString()));
}

// The attributes of a ShoalCommunicate op: a collective on a group, or an access to a store. It is
// trivially copyable, so that XLA can carry it as bytes.
struct Communication {
  enum class Access : uint8_t { kCollective, kPublish, kFetch };

  Communication() = default;
  explicit Communication(tensorflow::OpKernelConstruction* context)
      : op(parse_reduce_op(attribute<std::string>(context, "reduction"))),
        root(attribute<int>(context, "root")),
        target(attribute<int>(context, "target")),
        label(attribute<int64_t>(context, "label")) {
    const auto text = attribute<std::string>(context, "kind");
    access = text == "publish" ? Access::kPublish
             : text == "fetch" ? Access::kFetch
                               : Access::kCollective;
    if (access == Access::kCollective) kind = parse_kind(text);
  }

  bool has_results() const { return access != Access::kPublish; }
  bool gathers() const { return kind == Kind::kAllGather; }
  int group_size() const { return Group::registry().find(target)->size(); }

  // To which the caller adds the buffers.
  Collective empty_call() const { return {kind, op, root, 1, label, {}}; }

  // `numbers` is a fetch's peer and coefficients, and otherwise the weight.
  double run(Collective& call, const double* numbers, size_t count, const Cancelled& stop) const {
    if (count != (access == Access::kFetch ? 3 : 1)) {
      throw Error("a weight, a peer or a coefficient must be a single number");
    }
    if (access == Access::kCollective) {
      call.weight = numbers[0];
      return Group::registry().find(target)->run(call, stop);
    }
    const std::shared_ptr<Store> store = Store::registry().find(target);
    if (access == Access::kPublish) store->publish(call);
    if (access == Access::kFetch) store->fetch(call, numbers[0], numbers[1], numbers[2]);
    return 0;
  }

  Access access = Access::kCollective;
  Kind kind = Kind::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  int target = 0;
  uint64_t label = 0;
};

}  // namespace shoal
