// Three threads run collectives on emulated GPUs, through the recording stand-in for NCCL.
#include "cuda/tests/ranks.h"
#include "cuda/tests/recording_nccl.h"

namespace shoal {
namespace {

void run(Group& group) {
  const int rank = group.rank();
  Topology topology = direct_topology(rank);
  topology.nccl = SHOAL_RECORDING_NCCL;
  group.set_topology(topology);

  // Started in the background, so it must still reach NCCL before the next one.
  std::vector<float> large((16 << 20) + 5, rank + 1);
  Collective sum = all_reduce(ReduceOp::kSum, 1);
  add(sum, large, DType::kFloat32);
  std::future<double> started = group.start(sum);

  // Rank 0 is left out, and the weights of the others are 1 and 2.
  const float value = rank == 0 ? NAN : 3 * rank;
  std::vector<float> first(10, value), second(100, value);
  std::vector<double> doubles(7, value);
  Collective mean = all_reduce(ReduceOp::kMean, rank);
  add(mean, first, DType::kFloat32);
  add(mean, doubles, DType::kFloat64);
  add(mean, second, DType::kFloat32);
  require(group.run(mean) == 3 && started.get() == kSize, "the total weights");
  require(holds(large, 6.f), "a sum beyond the fused buffer");
  require(holds(first, 5.f) && holds(second, 5.f) && holds(doubles, 5.), "a weighted mean");

  std::vector<float> own(20, 2 * rank);
  Collective halfway = all_reduce(ReduceOp::kMean, 1);
  halfway.share = 0.5;
  add(halfway, own, DType::kFloat32);
  group.run(halfway);
  require(holds(own, rank + 1.f), "a share of the mean");

  std::vector<int16_t> small(9, rank);
  Collective maximum = all_reduce(ReduceOp::kMax, 1);
  add(maximum, small, DType::kInt16);
  group.run(maximum);
  require(holds<int16_t>(small, kSize - 1), "a maximum, which goes round NCCL");

  std::vector<float> uneven(5 + (rank == 1));
  Collective disputed = all_reduce(ReduceOp::kSum, 1);
  add(disputed, uneven, DType::kFloat32);
  try {
    group.run(disputed);
    require(false, "ranks that disagree get an error");
  } catch (const Error& error) {
    require(std::string_view(error.what()).find("ranks disagree") == 0,
            "the error names the cause");
  }
}

}  // namespace
}  // namespace shoal

int main() {
  using namespace shoal;
  run_ranks(run);
  const std::vector<std::string> expected = {"init 3",
                                             "all_reduce 5008 type 7 op 0",  // the start-up check
                                             "all_reduce 16777216 type 7 op 0",
                                             "all_reduce 16 type 7 op 0",
                                             "all_reduce 128 type 7 op 0",
                                             "all_reduce 16 type 8 op 0",
                                             "all_reduce 32 type 7 op 0",
                                             "abort"};
  for (int rank = 0; rank < kSize; ++rank) require(nccl_calls(rank) == expected, "NCCL's calls");
  std::cout << "every rank made the expected NCCL calls\n";
}
