// Three threads as the ranks of a group, each with a GPU that the CPU plays.
#pragma once

#include <iostream>
#include <thread>

#include "collectives/group.h"
#include "cuda/runtime.h"
#include "cuda/tests/stand_in_driver.h"
#include "transport/shared_memory.h"

namespace shoal {

constexpr int kSize = 3;
constexpr Device kGpu = {0, nullptr};

inline void require(bool condition, const char* what) {
  if (condition) return;
  std::cerr << "failed: " << what << "\n";
  std::_Exit(1);
}

// Every rank sends its data to all the others.
inline Topology direct_topology(int rank) {
  Action send{0, {{Place::kInput, 0, Form::kRaw}}, Form::kRaw, false, -1, {}};
  Action fold{0, {}, Form::kResult, true, -1, {}};
  for (int peer = 0; peer < kSize; ++peer) {
    if (peer != rank) send.receivers.push_back(peer);
    fold.sources.push_back({peer == rank ? Place::kInput : Place::kPeer, peer, Form::kRaw});
  }
  Topology topology{};
  topology.routes[0].all_reduce = {1, 0, 1, 1, {{send}, {fold}}};
  return topology;
}

// Under the stand-in for the driver, only its copies can follow a GPU's address.
template <class T>
T* on_gpu(T* data) {
  const uintptr_t mark = cuda::build().empty() ? kDeviceMark : 0;
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(data) | mark);
}

template <class T>
void add(Collective& call, std::vector<T>& data, DType type) {
  const size_t length = data.size();
  call.add(on_gpu(data.data()), on_gpu(data.data()), type, &length, 1);
}

inline Collective all_reduce(ReduceOp op, double weight) {
  Collective call{Kind::kAllReduce, op, 0, weight, 0, {}};
  call.device = kGpu;
  return call;
}

template <class T>
bool holds(const std::vector<T>& data, T value) {
  return data == std::vector<T>(data.size(), value);
}

inline void run_ranks(void (*run)(Group&)) {
  const auto region = std::make_shared<Region>(Region::Settings{kSize, 2, 120});
  std::vector<std::thread> threads;
  for (int rank = 0; rank < kSize; ++rank) {
    threads.emplace_back([&, rank] {
      Group group(0, std::make_unique<SharedMemory>(region, rank));
      run(group);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace shoal
