// What the TensorFlow kernels and the XLA kernels share: attributes, types and errors.
#pragma once

#include "collectives/group.h"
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
  if (x != y) throw Error(concat("cannot blend shapes ", x.DebugString(), " and ", y.DebugString()));
}

struct CollectiveAttributes {
  CollectiveAttributes() = default;
  explicit CollectiveAttributes(tensorflow::OpKernelConstruction* context)
      : kind(parse_kind(attribute<std::string>(context, "kind"))),
        op(parse_reduce_op(attribute<std::string>(context, "reduction"))),
        root(attribute<int>(context, "root")),
        group(attribute<int>(context, "group")),
        label(attribute<int64_t>(context, "label")) {}

  Collective collective(double weight) const {
    return {kind, op, root, weight, static_cast<uint64_t>(label), {}};
  }

  Kind kind;
  ReduceOp op;
  int root;
  int group;
  int64_t label;
};

}  // namespace shoal
