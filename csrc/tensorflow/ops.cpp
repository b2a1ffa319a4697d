// Shoal's TensorFlow ops and their kernels. Each op takes a whole list of tensors.
#include "tensorflow/core/common_runtime/input_colocation_exemption_registry.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/kernels.h"
#include "xla/stream_executor/stream.h"
#include "xla/stream_executor/stream_executor.h"

namespace shoal {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::shape_inference::InferenceContext;

absl::Status communication_shapes(InferenceContext* context) {
  std::string kind;
  TF_RETURN_IF_ERROR(context->GetAttr("kind", &kind));
  const int count = context->num_outputs() - 3;
  for (int i = 0; i < count; ++i) {
    auto shape = context->input(i);
    if (kind == name(Kind::kAllGather)) {
      TF_RETURN_IF_ERROR(context->Concatenate(context->UnknownShapeOfRank(1), shape, &shape));
    } else if (kind == name(Kind::kReduceScatter) && context->Rank(shape) > 0) {
      TF_RETURN_IF_ERROR(context->ReplaceDim(shape, 0, context->UnknownDim(), &shape));
    }
    context->set_output(i, shape);
  }
  context->set_output(count + 2, context->Scalar());
  context->set_output(count, context->Scalar());
  context->set_output(count + 1, context->Vector(2));
  return absl::OkStatus();
}

absl::Status blend_shapes(InferenceContext* context) {
  const int count = context->num_outputs();
  for (int i = 0; i < count; ++i) {
    auto shape = context->input(i);
    TF_RETURN_IF_ERROR(context->Merge(shape, context->input(count + i), &shape));
    context->set_output(i, shape);
  }
  return absl::OkStatus();
}

absl::Status dot_shape(InferenceContext* context) {
  context->set_output(0, context->Vector(context->num_inputs() / 2));
  return absl::OkStatus();
}

absl::Status cast_shapes(InferenceContext* context) {
  const int count = std::min(context->num_inputs(), context->num_outputs());
  for (int i = 0; i < count; ++i) context->set_output(i, context->input(i));
  return absl::OkStatus();
}

// `order` is a variable that stands for the process. TensorFlow runs the ops that take one variable
// in program order, across branches, loops and calls. `position` does the same for session graphs:
// see session_order.cpp. The list holds tensors or variables, whose elements have the types E. The
// op assigns the variables itself, so R is empty for those, a publish and a send, and otherwise is
// E. `overwrite` lets XLA put each result over its input, which it must then copy if still needed.
REGISTER_OP("ShoalCommunicate")
    .Input("tensors: T")
    .Input("numbers: double")
    .Input("order: resource")
    .Output("results: R")
    .Output("number: double")
    .Output("norms: double")
    .Output("sequence: double")
    .Attr("T: list(type) >= 0")
    .Attr("E: list(type) >= 0")
    .Attr("R: list(type) >= 0")
    .Attr("kind: string")
    .Attr("reduction: string")
    .Attr("wire: string")
    .Attr("root: int")
    .Attr("target: int")
    .Attr("bypass: int = -1")
    .Attr("label: int")
    .Attr("position: int")
    .Attr("overwrite: bool")
    .SetIsStateful()
    .SetShapeFn(communication_shapes);

// The kernels never open `order`, so it may be on another device, and ops on the CPU and on a GPU
// keep one order. An op on variables must be placed beside them by its caller.
const tensorflow::input_colocation_exemption_registration::InputColocationExemptionRegistration
    kExempt("ShoalCommunicate");

REGISTER_OP("ShoalBlend")
    .Input("x: T")
    .Input("y: T")
    .Input("a: double")
    .Input("b: double")
    .Output("results: T")
    .Attr("T: list(type)")
    .SetShapeFn(blend_shapes);

REGISTER_OP("ShoalDot")
    .Input("x: T")
    .Input("y: T")
    .Output("products: double")
    .Attr("T: list(type)")
    .SetShapeFn(dot_shape);

REGISTER_OP("ShoalCast")
    .Input("x: T")
    .Output("results: R")
    .Attr("T: list(type)")
    .Attr("R: list(type)")
    .SetShapeFn(cast_shapes);

// Only the ordinal and the stream's handle pass between TensorFlow's CUDA and Shoal's.
Device device_of(OpKernelContext* context) {
  if (!context->device()->tensorflow_accelerator_device_info()) return {};
  const stream_executor::Stream* const stream = context->op_device_context()->stream();
  return {stream->parent()->device_ordinal(), stream->platform_specific_handle().stream};
}

// A running op's tensors, as call.h reads them.
struct Tensors {
  const void* operand(int i) const { return context->input(i).data(); }
  size_t count(int i) const { return context->input(i).NumElements(); }
  void* result(int i) const { return context->mutable_output(i)->data(); }
  double number(int i) const {
    if (count(i) != 1) {
      throw Error(concat("a coefficient is one number, not of shape ",
                         context->input(i).shape().DebugString()));
    }
    return *static_cast<const double*>(operand(i));
  }

  OpKernelContext* context;
  Device device = device_of(context);
};

class CommunicateKernel {
 public:
  explicit CommunicateKernel(OpKernelConstruction* context)
      : communication_(context), types_(element_types(context, "E")) {}

  void run(OpKernelContext* context) {
    const int count = types_.size();
    Collective call = communication_.empty_call(device_of(context));
    call.buffers.reserve(count);
    std::vector<Assignment> assignments;
    for (int i = 0; i < count; ++i) {
      const Tensor* input = &context->input(i);
      Tensor* output = nullptr;
      if (input->dtype() == tensorflow::DT_RESOURCE) {
        if (call.has_blocks()) throw Error(concat(name(call.kind), " cannot assign variables"));
        assignments.reserve(count);
        Assignment& assignment = assignments.emplace_back(context, i, communication_.has_results());
        input = &assignment.before;
        output = &assignment.after;
      } else if (call.has_blocks()) {
        const auto given = input->shape().dim_sizes();
        const tensorflow::TensorShape shape(call.output_shape(given.data(), given.size()));
        require(context->allocate_output(i, shape, &output));
      } else if (communication_.has_results()) {
        require(context->forward_input_or_allocate_output({i}, i, input->shape(), &output));
      }
      const auto shape = input->shape().dim_sizes();
      call.add(input->data(), output ? output->data() : nullptr, types_[i], shape.data(),
               shape.size());
    }
    const auto answer = [&](int from_end, const tensorflow::TensorShape& shape) {
      Tensor* tensor;
      require(context->allocate_output(context->num_outputs() - from_end, shape, &tensor));
      return tensor->flat<double>().data();
    };
    const auto numbers = context->input(count).flat<double>();
    communication_.run(call, numbers.data(), numbers.size(),
                       {answer(3, {}), answer(2, {2}), answer(1, {})}, [context] {
                         return context->cancellation_manager() &&
                                context->cancellation_manager()->IsCancelled();
                       });
    for (Assignment& assignment : assignments) assignment.commit();
  }

 private:
  Communication communication_;
  std::vector<DType> types_;
};

class BlendKernel {
 public:
  explicit BlendKernel(OpKernelConstruction* context) : types_(element_types(context)) {}

  void run(OpKernelContext* context) {
    const int count = types_.size();
    for (int i = 0; i < count; ++i) {
      const auto& shape = context->input(i).shape();
      require_same_shape("blend", shape, context->input(count + i).shape());
      Tensor* result;
      require(context->forward_input_or_allocate_output({count + i, i}, i, shape, &result));
    }
    blend_lists(Tensors{context}, types_);
  }

 private:
  std::vector<DType> types_;
};

class DotKernel {
 public:
  explicit DotKernel(OpKernelConstruction* context) : types_(element_types(context)) {}

  void run(OpKernelContext* context) {
    const int count = types_.size();
    for (int i = 0; i < count; ++i) {
      require_same_shape("multiply", context->input(i).shape(), context->input(count + i).shape());
    }
    Tensor* products;
    require(context->allocate_output(0, {count}, &products));
    dot_lists(Tensors{context}, types_);
  }

 private:
  std::vector<DType> types_;
};

class CastKernel {
 public:
  explicit CastKernel(OpKernelConstruction* context) : types_(cast_types(context)) {}

  void run(OpKernelContext* context) {
    for (int i = 0; i < context->num_inputs(); ++i) {
      Tensor* result;
      require(context->allocate_output(i, context->input(i).shape(), &result));
    }
    cast_lists(Tensors{context}, types_);
  }

 private:
  std::vector<DType> types_;
};

REGISTER_KERNEL_BUILDER(Name("ShoalCommunicate").Device(tensorflow::DEVICE_CPU),
                        GuardedOpKernel<CommunicateKernel>);
REGISTER_KERNEL_BUILDER(Name("ShoalBlend").Device(tensorflow::DEVICE_CPU),
                        GuardedOpKernel<BlendKernel>);
REGISTER_KERNEL_BUILDER(Name("ShoalDot").Device(tensorflow::DEVICE_CPU),
                        GuardedOpKernel<DotKernel>);
REGISTER_KERNEL_BUILDER(Name("ShoalCast").Device(tensorflow::DEVICE_CPU),
                        GuardedOpKernel<CastKernel>);

// Other types, which are mostly counters and flags, are left to the CPU.
constexpr tensorflow::DataType kFloatingTypes[] = {tensorflow::DT_HALF, tensorflow::DT_BFLOAT16,
                                                   tensorflow::DT_FLOAT, tensorflow::DT_DOUBLE};
REGISTER_KERNEL_BUILDER(Name("ShoalCommunicate")
                            .Device(tensorflow::DEVICE_GPU)
                            .TypeConstraint("E", kFloatingTypes)
                            .HostMemory("numbers")
                            .HostMemory("order")
                            .HostMemory("number")
                            .HostMemory("norms")
                            .HostMemory("sequence"),
                        GuardedOpKernel<CommunicateKernel>);
REGISTER_KERNEL_BUILDER(Name("ShoalBlend")
                            .Device(tensorflow::DEVICE_GPU)
                            .TypeConstraint("T", kFloatingTypes)
                            .HostMemory("a")
                            .HostMemory("b"),
                        GuardedOpKernel<BlendKernel>);
REGISTER_KERNEL_BUILDER(
    Name("ShoalDot").Device(tensorflow::DEVICE_GPU).TypeConstraint("T", kFloatingTypes),
    GuardedOpKernel<DotKernel>);
REGISTER_KERNEL_BUILDER(
    Name("ShoalCast").Device(tensorflow::DEVICE_GPU).TypeConstraint("T", kFloatingTypes),
    GuardedOpKernel<CastKernel>);

}  // namespace
}  // namespace shoal
