// Collectives and kernels on GPU memory. It is built for emulated.cpp, where large calls stay on
// the GPU and small ones go through the host, and as a build without CUDA, where all of them do.
#include "cuda/tests/ranks.h"

namespace shoal {
namespace {

void test_mean(Group& group, size_t length) {
  const int rank = group.rank();
  std::vector<float> in_place(length, 3 * rank);
  std::vector<double> input(5, -3 * rank), output(5);
  double norms[2] = {};
  Collective mean = all_reduce(ReduceOp::kMean, rank);
  mean.norms = norms;
  add(mean, in_place, DType::kFloat32);
  add(mean, input, DType::kFloat64);
  mean.buffers.back().output = on_gpu(output.data());
  require(group.run(mean) == 3, "the total weight");
  require(holds(in_place, 5.f) && holds(output, -5.), "a weighted mean");
  require(holds(input, -3. * rank), "an input is left alone");
  require(norms[0] == 9. * rank * rank * (length + 5) && norms[1] == 25. * (length + 5), "norms");
}

void test_gather(Group& group, size_t length) {
  std::vector<int32_t> own(length, group.rank()), all(kSize * length), expected;
  Collective gather = all_reduce(ReduceOp::kSum, 1);
  gather.kind = Kind::kAllGather;
  gather.size = kSize;
  add(gather, own, DType::kInt32);
  gather.buffers[0].output = on_gpu(all.data());
  group.run(gather);
  for (int rank = 0; rank < kSize; ++rank) expected.insert(expected.end(), length, rank);
  require(all == expected, "an all-gather");
}

void test_kernels() {
  std::vector<float> x(9, 2), y(9, 4);
  std::vector<double> wide(9);
  double product;
  const auto queue = Queue::open(kGpu);
  queue->blend(DType::kFloat32, on_gpu(x.data()), 0.5, on_gpu(x.data()), 2, on_gpu(y.data()), 9);
  queue->dot(DType::kFloat32, on_gpu(&product), on_gpu(x.data()), on_gpu(y.data()), 9);
  queue->cast(DType::kFloat64, on_gpu(wide.data()), DType::kFloat32, on_gpu(x.data()), 9);
  queue->finish();
  require(holds(x, 9.f) && product == 9 * 36 && holds(wide, 9.), "a blend, a product and a cast");
}

void run(Group& group) {
  const int rank = group.rank();
  Topology topology = direct_topology(rank);
  Plan& gather = topology.routes[0].all_gather.emplace(Plan{kSize, 0, 1, 1, {{}, {}}});
  Action send = topology.routes[0].all_reduce.stages[0][0];
  send.chunk = rank;
  send.to_output = true;
  gather.stages[0] = {send};
  for (const int peer : send.receivers) {
    const Source theirs = {Place::kPeer, peer, Form::kRaw};
    gather.stages[1].push_back({static_cast<size_t>(peer), {theirs}, Form::kRaw, true, -1, {}});
  }
  group.set_topology(topology);
  for (const size_t length : {7, 300'001, 0, 1000}) {
    test_mean(group, length);
    test_gather(group, length);
  }
  test_kernels();
}

}  // namespace
}  // namespace shoal

int main() {
  shoal::run_ranks(shoal::run);
  std::cout << "the collectives and kernels are right\n";
}
