// The op that makes an optimizer's update of a whole list of variables, and its two kernels.
#include "tensorflow/compilers.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/util/work_sharder.h"
#include "tensorflow/kernels.h"
#include "updates/loops.h"

namespace shoal {
namespace {

// `state` has each variable, followed by its slots. updates/rules.h says what the numbers are.
REGISTER_OP("ShoalUpdate")
    .Input("gradients: N * T")
    .Input("numbers: M * T")
    .Input("state: S * resource")
    .Attr("T: {float, double}")
    .Attr("N: int")
    .Attr("M: int")
    .Attr("S: int")
    .Attr("rule: string")
    .Attr("decays: list(bool)")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

// The op's attributes, and the places of its inputs.
struct UpdateLayout {
  explicit UpdateLayout(tensorflow::OpKernelConstruction* context)
      : rule(parse<updates::Rule>(updates::kRuleNames, attribute<std::string>(context, "rule"),
                                  "rule")),
        decays(attribute<std::vector<bool>>(context, "decays")) {
    if (attribute<int>(context, "N") != count || attribute<int>(context, "S") != count * states ||
        attribute<int>(context, "M") != updates::kNumbers) {
      throw Error("an update's lists do not suit its rule");
    }
  }

  int state(int variable, int k) const { return count + updates::kNumbers + variable * states + k; }

  template <class Value, class Read>
  updates::Numbers<Value> numbers(const Read& read) const {
    const auto at = [&](int i) -> Value { return read(count + i); };
    return {at(0), at(1), at(2), at(3), at(4), at(5), at(6)};
  }

  const updates::Rule rule;
  const std::vector<bool> decays;
  const int count = decays.size(), states = updates::states_of(rule);
};

template <class T>
struct UpdateKernel : UpdateLayout {
  using UpdateLayout::UpdateLayout;

  void run(tensorflow::OpKernelContext* context) const {
    const auto given = numbers<T>([&](int i) {
      require_same_shape("update by numbers of", context->input(i).shape(), {});
      return context->input(i).scalar<T>()();
    });
    const auto& pool = *context->device()->tensorflow_cpu_worker_threads();
    std::vector<Assignment> assignments;
    for (int i = 0; i < count; ++i) {
      const tensorflow::Tensor& gradient = context->input(i);
      updates::Task<T> task{rule, decays[i], given, gradient.flat<T>().data(), {}, {}};
      for (int k = 0; k < states; ++k) {
        Assignment& assignment = assignments.emplace_back(context, state(i, k), true);
        if (assignment.before.dtype() != gradient.dtype()) throw Error("an update has one type");
        require_same_shape("update with", assignment.before.shape(), gradient.shape());
        task.before[k] = static_cast<const T*>(assignment.before.data());
        task.after[k] = static_cast<T*>(assignment.after.data());
      }
      tensorflow::Shard(pool.num_threads, pool.workers, gradient.NumElements(), states,
                        [&](int64_t begin, int64_t end) { updates::run(task, begin, end); });
      for (Assignment& assignment : assignments) assignment.commit();
      assignments.clear();
    }
  }
};

// XLA fuses the rule's operations by itself.
struct UpdateCompiler : UpdateLayout {
  using UpdateLayout::UpdateLayout;

  struct Math {
    static xla::XlaOp sqrt(xla::XlaOp x) { return xla::Sqrt(x); }
    static xla::XlaOp max(xla::XlaOp a, xla::XlaOp b) { return xla::Max(a, b); }
  };

  void run(tensorflow::XlaOpKernelContext* context) const {
    const auto given = numbers<xla::XlaOp>([&](int i) { return context->Input(i); });
    for (int i = 0; i < count; ++i) {
      const tensorflow::DataType type = context->input_type(i);
      xla::XlaOp values[updates::kMostStates];
      for (int k = 0; k < states; ++k) {
        require(context->ReadVariableInput(state(i, k), type, nullptr, &values[k]));
      }
      updates::with_rule(rule, [&](auto chosen) {
        updates::apply<chosen, Math>(values, context->Input(i), given, decays[i]);
      });
      for (int k = 0; k < states; ++k)
        require(context->AssignVariable(state(i, k), type, values[k]));
    }
  }
};

REGISTER_KERNEL_BUILDER(
    Name("ShoalUpdate").Device(tensorflow::DEVICE_CPU).TypeConstraint<float>("T"),
    GuardedOpKernel<UpdateKernel<float>>);
REGISTER_KERNEL_BUILDER(
    Name("ShoalUpdate").Device(tensorflow::DEVICE_CPU).TypeConstraint<double>("T"),
    GuardedOpKernel<UpdateKernel<double>>);
SHOAL_REGISTER_COMPILER("ShoalUpdate", UpdateCompiler);

}  // namespace
}  // namespace shoal
