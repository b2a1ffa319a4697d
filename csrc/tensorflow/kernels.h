// What the kernels that TensorFlow runs itself have in common.
#pragma once

#include "tensorflow/call.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace shoal {

template <class Body>
struct GuardedOpKernel : Guarded<tensorflow::OpKernel, Body> {
  using Guarded<tensorflow::OpKernel, Body>::Guarded;
  void Compute(tensorflow::OpKernelContext* context) override { this->run(context); }
};

// A variable's value, and where its next value goes: over it, unless something else still reads it.
class Assignment {
 public:
  Assignment(tensorflow::OpKernelContext* context, int input, bool writes) {
    require(LookupResource(context, HandleFromInput(context, input), &variable_));
    const tensorflow::mutex_lock lock(*variable_->mu());
    const bool shared = !variable_->tensor()->RefCountIsOne();
    before = after = *variable_->tensor();
    if (writes && shared) require(context->allocate_temp(before.dtype(), before.shape(), &after));
  }

  void commit() {
    if (after.data() == before.data()) return;
    const tensorflow::mutex_lock lock(*variable_->mu());
    *variable_->tensor() = after;
  }

  tensorflow::Tensor before, after;

 private:
  tensorflow::core::RefCountPtr<tensorflow::Var> variable_;
};

}  // namespace shoal
