// What the kernels that compile an op for XLA have in common.
#pragma once

#include "tensorflow/call.h"
#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"
#include "tensorflow/compiler/tf2xla/xla_op_registry.h"

namespace shoal {

template <class Body>
struct GuardedXlaOpKernel : Guarded<tensorflow::XlaOpKernel, Body> {
  using Guarded<tensorflow::XlaOpKernel, Body>::Guarded;
  void Compile(tensorflow::XlaOpKernelContext* context) override { this->run(context); }
};

// Registered as plain kernels of XLA's compilation devices. REGISTER_XLA_OP would miss a library
// loaded after the process's first tf.function, because TensorFlow reads that registry only once.
#define SHOAL_REGISTER_COMPILER(op, Compiler)                              \
  REGISTER_KERNEL_BUILDER(Name(op).Device(tensorflow::DEVICE_CPU_XLA_JIT), \
                          GuardedXlaOpKernel<Compiler>);                   \
  REGISTER_KERNEL_BUILDER(Name(op).Device(tensorflow::DEVICE_GPU_XLA_JIT), \
                          GuardedXlaOpKernel<Compiler>)

}  // namespace shoal
