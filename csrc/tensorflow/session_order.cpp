// A session runs independent ops in any order, and each rank could pick a different one. Edges
// added while the graph is built would make every collective pull in all earlier ones, fetched or
// not. So this pass adds them after the graph has been pruned to what one run() needs.
#include <map>

#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/graph/graph.h"

namespace shoal {
namespace {

// An op inside a branch cannot be chained, because it may not run. Two markers around the branch
// take its place in the chain.
REGISTER_OP("ShoalMarker")
    .Attr("position: int")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

class MarkerKernel : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(tensorflow::OpKernelContext*) override {}
};

REGISTER_KERNEL_BUILDER(Name("ShoalMarker").Device(tensorflow::DEVICE_CPU), MarkerKernel);

class SessionOrder : public tensorflow::GraphOptimizationPass {
 public:
  absl::Status Run(const tensorflow::GraphOptimizationPassOptions& options) override {
    if (options.graph == nullptr) return absl::OkStatus();
    tensorflow::Graph& graph = **options.graph;
    std::multimap<int64_t, tensorflow::Node*> collectives;
    for (tensorflow::Node* node : graph.op_nodes()) {
      if (node->type_string() != "ShoalCommunicate" && node->type_string() != "ShoalMarker")
        continue;
      int64_t position;
      TF_RETURN_IF_ERROR(GetNodeAttr(node->attrs(), "position", &position));
      if (position >= 0) collectives.emplace(position, node);
    }
    tensorflow::Node* previous = nullptr;
    for (const auto& [position, node] : collectives) {
      if (previous) graph.AddControlEdge(previous, node);
      previous = node;
    }
    return absl::OkStatus();
  }
};

REGISTER_OPTIMIZATION(tensorflow::OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 0, SessionOrder);

}  // namespace
}  // namespace shoal
