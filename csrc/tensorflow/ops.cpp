// Shoal's TensorFlow ops and their CPU kernels. Each op takes a whole list of tensors.
#include "tensorflow/call.h"
#include "tensorflow/core/framework/cancellation.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace shoal {
namespace {

using tensorflow::OpKernel;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::shape_inference::InferenceContext;

absl::Status communication_shapes(InferenceContext* context) {
  std::string kind;
  TF_RETURN_IF_ERROR(context->GetAttr("kind", &kind));
  const int count = context->num_outputs() - 1;
  for (int i = 0; i < count; ++i) {
    auto shape = context->input(i);
    if (kind == name(Kind::kAllGather)) {
      TF_RETURN_IF_ERROR(context->Concatenate(context->UnknownShapeOfRank(1), shape, &shape));
    }
    context->set_output(i, shape);
  }
  context->set_output(count, context->Scalar());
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

// `order` is a variable that stands for the group. TensorFlow runs the ops that take one variable
// in program order, across branches, loops and calls. `position` does the same for session graphs:
// see session_order.cpp. R is T, or empty for a publish.
REGISTER_OP("ShoalCommunicate")
    .Input("tensors: T")
    .Input("numbers: double")
    .Input("order: resource")
    .Output("results: R")
    .Output("total_weight: double")
    .Attr("T: list(type) >= 0")
    .Attr("R: list(type) >= 0")
    .Attr("kind: string")
    .Attr("reduction: string")
    .Attr("root: int")
    .Attr("target: int")
    .Attr("label: int")
    .Attr("position: int")
    .SetIsStateful()
    .SetShapeFn(communication_shapes);

REGISTER_OP("ShoalBlend")
    .Input("x: T")
    .Input("y: T")
    .Input("a: double")
    .Input("b: double")
    .Output("results: T")
    .Attr("T: list(type)")
    .SetShapeFn(blend_shapes);

double scalar(const Tensor& tensor, const char* what) {
  if (tensor.NumElements() != 1) {
    throw Error(concat(what, " is one number, not of shape ", tensor.shape().DebugString()));
  }
  return tensor.flat<double>()(0);
}

template <class Body>
struct GuardedOpKernel : Guarded<OpKernel, Body> {
  using Guarded<OpKernel, Body>::Guarded;
  void Compute(OpKernelContext* context) override { this->run(context); }
};

class CommunicateKernel {
 public:
  explicit CommunicateKernel(OpKernelConstruction* context)
      : communication_(context), types_(element_types(context)) {}

  void run(OpKernelContext* context) {
    const int count = types_.size();
    Collective call = communication_.empty_call();
    call.buffers.reserve(count);
    for (int i = 0; i < count; ++i) {
      const Tensor& input = context->input(i);
      Tensor* output = nullptr;
      if (communication_.gathers()) {
        tensorflow::TensorShape shape = input.shape();
        shape.InsertDim(0, communication_.group_size());
        require(context->allocate_output(i, shape, &output));
      } else if (communication_.has_results()) {
        require(context->forward_input_or_allocate_output({i}, i, input.shape(), &output));
      }
      const auto shape = input.shape().dim_sizes();
      call.add(input.data(), output ? output->data() : nullptr, types_[i], shape.data(),
               shape.size());
    }
    Tensor* total_weight;
    require(context->allocate_output(context->num_outputs() - 1, {}, &total_weight));
    const auto numbers = context->input(count).flat<double>();
    total_weight->scalar<double>()() =
        communication_.run(call, numbers.data(), numbers.size(), [context] {
          return context->cancellation_manager() && context->cancellation_manager()->IsCancelled();
        });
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
    const double a = scalar(context->input(2 * count), "a coefficient");
    const double b = scalar(context->input(2 * count + 1), "a coefficient");
    for (int i = 0; i < count; ++i) {
      const Tensor &x = context->input(i), &y = context->input(count + i);
      require_blendable(x.shape(), y.shape());
      Tensor* result;
      require(context->forward_input_or_allocate_output({count + i, i}, i, x.shape(), &result));
      blend(types_[i], result->data(), a, x.data(), b, y.data(), x.NumElements());
    }
  }

 private:
  std::vector<DType> types_;
};

REGISTER_KERNEL_BUILDER(Name("ShoalCommunicate").Device(tensorflow::DEVICE_CPU),
                        GuardedOpKernel<CommunicateKernel>);
REGISTER_KERNEL_BUILDER(Name("ShoalBlend").Device(tensorflow::DEVICE_CPU),
                        GuardedOpKernel<BlendKernel>);

}  // namespace
}  // namespace shoal
