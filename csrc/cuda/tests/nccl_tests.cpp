// Three threads run collectives on emulated GPUs, through the recording stand-in for NCCL.
#include <iostream>
#include <thread>

#include "collectives/group.h"
#include "cuda/tests/recording_nccl.h"
#include "transport/shared_memory.h"

namespace shoal {
namespace {

constexpr int kSize = 3;
constexpr Device kGpu = {0, nullptr};

void require(bool condition, const char* what) {
  if (condition) return;
  std::cerr << "failed: " << what << "\n";
  std::_Exit(1);
}

// Every rank sends its data to all the others.
Topology direct_topology(int rank) {
  Action send{0, {{Place::kInput, 0, Form::kRaw}}, Form::kRaw, false, -1, {}};
  Action fold{0, {}, Form::kResult, true, -1, {}};
  for (int peer = 0; peer < kSize; ++peer) {
    if (peer != rank) send.receivers.push_back(peer);
    fold.sources.push_back({peer == rank ? Place::kInput : Place::kPeer, peer, Form::kRaw});
  }
  Topology topology{};
  topology.routes[0].all_reduce = {1, 0, 1, 1, {{send}, {fold}}};
  topology.nccl = SHOAL_RECORDING_NCCL;
  return topology;
}

template <class T>
void add(Collective& call, std::vector<T>& data, DType type) {
  const size_t length = data.size();
  call.add(data.data(), data.data(), type, &length, 1);
}

Collective all_reduce(ReduceOp op, double weight) {
  Collective call{Kind::kAllReduce, op, 0, weight, 0, {}};
  call.device = kGpu;
  return call;
}

template <class T>
bool holds(const std::vector<T>& data, T value) {
  return data == std::vector<T>(data.size(), value);
}

void run(Group& group) {
  const int rank = group.rank();
  group.set_topology(direct_topology(rank));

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
  const auto region = std::make_shared<Region>(Region::Settings{kSize, 2, 120});
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kSize; ++rank) {
    threads.emplace_back([&, rank] {
      Group group(0, std::make_unique<SharedMemory>(region, rank));
      run(group);
    });
  }
  for (std::thread& thread : threads) thread.join();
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
