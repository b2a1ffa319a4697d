// Runs the kernels, the transport, the executor and the store with threads for ranks, which is what
// lets the thread sanitizer see both sides. tests/csrc/test_sanitizers.py builds it, and writes the
// plans of real topologies to its standard input.
#include <algorithm>
#include <iostream>
#include <thread>

#include "collectives/group.h"
#include "collectives/store.h"
#include "transport/shared_memory.h"

namespace shoal {
namespace {

#define CHECK(condition)                                                      \
  if (!(condition)) {                                                         \
    std::cerr << __FILE__ << ":" << __LINE__ << ": failed: " #condition "\n"; \
    std::_Exit(1);                                                            \
  }

template <class T = size_t>
T next() {
  std::conditional_t<std::is_floating_point_v<T>, T, long long> value = 0;
  CHECK(std::cin >> value);
  return static_cast<T>(value);
}

template <class Read>
auto next_list(const Read& read) {
  std::vector<decltype(read())> list;
  for (size_t count = next(); list.size() < count;) list.push_back(read());
  return list;
}

Source next_source() { return {next<Place>(), next<int>(), next<Form>(), next<double>()}; }

Action next_action() {
  return {next(),      next_list(next_source), next<Form>(), next<bool>(),
          next<int>(), next_list(next<int>)};
}

Plan next_plan() {
  return {next(),        next(), next(), next(), next_list([] { return next_list(next_action); }),
          next<double>()};
}

// Its broadcast is from the last rank.
Topology next_topology(int size) {
  Topology topology{};
  for (size_t routes = next(); routes > 0; --routes) {
    const size_t least_bytes = next();
    topology.routes[least_bytes] = {next_plan(), next_plan(), {{size - 1, next_plan()}}};
  }
  topology.mix.phases = next_list(next_plan);
  topology.push.phases = next_list(next_plan);
  return topology;
}

template <class Body>
void on_every_rank(int size, const Body& body) {
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(body, rank);
  for (std::thread& thread : threads) thread.join();
}

// The host, or the GPU that cuda/tests/emulated.cpp plays.
thread_local Device device;

template <class T>
void add(Collective& call, const std::vector<T>& input, std::vector<T>& output, DType type) {
  call.device = device;
  const size_t length = input.size();
  call.add(input.data(), output.data(), type, &length, 1);
}

int32_t value(size_t i, int rank) { return i % 251 + 2 * rank; }

// Every kernel on arbitrary bits, with exact allocations, gives what the portable build gives.
void test_kernels() {
  const Kernels& portable = *available_kernels().back();
  uint64_t random = 1;
  for (size_t count : {1, 15, 64, 333}) {
    for (size_t index = 0; index < kNumericDTypes; ++index) {
      const auto type = static_cast<DType>(index);
      std::vector<std::vector<uint8_t>> inputs(5, std::vector<uint8_t>(count * size_of(type)));
      std::vector<Operand> operands;
      for (auto& input : inputs) {
        // A clear top exponent bit keeps floats finite: which NaN survives is not defined.
        for (uint8_t& byte : input) {
          byte = (random = hash_step(random, 1)) & (is_floating(type) ? 0xbf : 0xff);
        }
        operands.push_back({input.data(), false, 1});
      }
      const auto results = [&](const Kernels& build) {
        std::vector<std::vector<uint8_t>> all;
        for (size_t op = 0; op < kReduceOps; ++op) {
          for (size_t used = 1; used <= operands.size(); ++used) {
            void* result = all.emplace_back(inputs[0].size()).data();
            build.reducers[index][op].run(
                {operands.data(), used, {result, nullptr}, count, true, 1.0 * used});
          }
        }
        void* result = all.emplace_back(inputs[0].size()).data();
        build.blenders[index](result, 1.5, inputs[0].data(), -2, inputs[1].data(), count);
        for (size_t to = 0; is_floating(type) && to < kFloatingDTypes; ++to) {
          build.casts[to][index](all.emplace_back(count * kDTypeSizes[to]).data(), inputs[0].data(),
                                 count);
          const double product = build.dots[index](inputs[0].data(), inputs[to].data(), count);
          std::memcpy(all.emplace_back(sizeof product).data(), &product, sizeof product);
        }
        return all;
      };
      for (const Kernels* build : available_kernels()) CHECK(results(*build) == results(portable));
    }
  }
}

void test_collectives(Group& group, size_t length) {
  const int rank = group.rank(), size = group.size();
  std::vector<int32_t> whole(length), sum(length), copy(length), gathered(length * size);
  std::vector<float> first(length / 3), second(length);
  for (size_t i = 0; i < length; ++i) second[i] = whole[i] = value(i, rank);
  std::copy_n(second.begin(), first.size(), first.begin());

  Collective summing{Kind::kAllReduce, ReduceOp::kSum, 0, 1, 0, {}};
  add(summing, whole, sum, DType::kInt32);
  std::future<double> started = group.start(summing);

  std::vector<int32_t> mean = whole;  // widens on the way
  Collective averaging{Kind::kAllReduce, ReduceOp::kMean, 0, 1, 0, {}};
  add(averaging, first, first, DType::kFloat32);
  add(averaging, mean, mean, DType::kInt32);
  add(averaging, second, second, DType::kFloat32);
  CHECK(group.run(averaging) == size);
  CHECK(started.get() == size);

  Collective broadcasting{Kind::kBroadcast, ReduceOp::kSum, size - 1, 1, 0, {}};
  add(broadcasting, whole, copy, DType::kInt32);
  group.run(broadcasting);
  Collective gathering{Kind::kAllGather, ReduceOp::kSum, 0, 1, 0, {}};
  gathering.size = group.size();
  add(gathering, whole, gathered, DType::kInt32);
  group.run(gathering);
  group.run({});

  for (size_t i = 0; i < length; ++i) {
    const int32_t middle = value(i, 0) + size - 1;
    CHECK(sum[i] == middle * size && mean[i] == middle && second[i] == middle);
    CHECK(i >= first.size() || first[i] == middle);
    CHECK(copy[i] == value(i, size - 1));
    for (int of = 0; of < size; ++of) CHECK(gathered[of * length + i] == value(i, of));
  }
}

// Rank r's list has a block of `length` for each rank. Each also sends it to the next.
void test_blocks(Group& group, size_t length) {
  const int rank = group.rank(), size = group.size();
  std::vector<int32_t> own(size * length), reduced(length), swapped(own.size()), passed(own.size());
  for (size_t i = 0; i < own.size(); ++i) own[i] = value(i, rank);
  const auto run = [&](Kind kind, std::vector<int32_t>& output) {
    Collective call{kind, ReduceOp::kSum, 0, 1, 0, {}, Wire::kUnchanged, 0, rank + 1, rank - 1};
    call.size = size;
    add(call, own, output, DType::kInt32);
    if (kind == Kind::kSend) call.buffers[0].output = nullptr;
    group.run(call);
  };
  run(Kind::kReduceScatter, reduced);
  run(Kind::kAllToAll, swapped);
  if (rank > 0) run(Kind::kReceive, passed);
  if (rank + 1 < size) run(Kind::kSend, passed);

  for (size_t i = 0; i < length; ++i) {
    const size_t place = rank * length + i;
    CHECK(reduced[i] == (value(place, 0) + size - 1) * size);
    for (int of = 0; of < size; ++of) CHECK(swapped[of * length + i] == value(place, of));
    CHECK(rank == 0 || passed[place] == value(place, rank - 1));
  }
}

// The values are small enough for a wire to carry them and their sums exactly.
void test_conversions(Group& group, size_t length) {
  const int rank = group.rank(), size = group.size();
  std::vector<float> own(length), sum(length), received(length);
  for (size_t i = 0; i < length; ++i) own[i] = i % 7 + 2 * rank;
  std::vector<double> pulled(own.begin(), own.end());

  Collective summing{Kind::kAllReduce, ReduceOp::kSum, 0, 1, 0, {}, Wire::kBFloat16};
  add(summing, own, sum, DType::kFloat32);
  group.run(summing);
  Collective pulling{Kind::kAllReduce, ReduceOp::kMean, 0, 1, 0, {}};
  pulling.share = 0.5;
  add(pulling, pulled, pulled, DType::kFloat64);
  group.run(pulling);
  const int source = (rank + size - 1) % size;
  Collective passing{Kind::kExchange,   ReduceOp::kSum, 0, 1, 0, {}, Wire::kFloat16, 0,
                     (rank + 1) % size, source};
  add(passing, own, received, DType::kFloat32);
  group.run(passing);

  for (size_t i = 0; i < length; ++i) {
    const float middle = i % 7 + size - 1;
    CHECK(sum[i] == middle * size && pulled[i] == (own[i] + middle) / 2);
    CHECK(received[i] == i % 7 + 2 * source);
  }
}

// Gossip keeps the sum over ranks, and moves rank 0's zeros towards the others' values.
void test_gossip(Group& group, size_t length) {
  const int size = group.size();
  for (Kind kind : {Kind::kMix, Kind::kPush}) {
    for (Wire wire : {Wire::kUnchanged, Wire::kFloat16}) {
      std::vector<float> data(length, group.rank());
      Collective call{kind, ReduceOp::kSum, 0, 1, 0, {}, wire};
      add(call, data, data, DType::kFloat32);
      for (; call.step < 3; ++call.step) group.run(call);
      for (float value : data) CHECK(value == data[0] && (value > 0 || size == 1));
      std::vector<float> total(data.begin(), data.begin() + (length > 0));
      Collective summing{Kind::kAllReduce, ReduceOp::kSum, 0, 1, 0, {}};
      add(summing, total, total, DType::kFloat32);
      group.run(summing);
      for (float value : total) CHECK(std::abs(value - size * (size - 1) / 2) < 0.05);
    }
  }
}

void test_mismatch(Group& group) {
  std::vector<float> data(1000 + (group.rank() == 1));
  Collective call{Kind::kAllReduce, ReduceOp::kSum, 0, 1, 0, {}};
  add(call, data, data, DType::kFloat32);
  std::string reason;
  try {
    group.run(call);
  } catch (const Error& error) {
    reason = error.what();
  }
  CHECK(reason.find("ranks disagree") == 0);
}

void test_topology() {
  const int size = next<int>();
  std::vector<Topology> topologies;
  for (int rank = 0; rank < size; ++rank) topologies.push_back(next_topology(size));
  const auto region = std::make_shared<Region>(Region::Settings{size, 2, 120});
  std::atomic<int> finished = 0;
  on_every_rank(size, [&](int rank) {
    Group group(0, std::make_unique<SharedMemory>(region, rank));
    group.set_topology(topologies[rank]);
    for (size_t length : {0, 1, 17, 1000, 65537, 700001}) test_collectives(group, length);
    for (size_t length : {0, 17, 300001}) {
      test_blocks(group, length);
      test_conversions(group, length);
      test_gossip(group, length);
    }
    device.index = 0;
    for (size_t length : {0, 17, 5000}) {
      test_collectives(group, length);
      test_blocks(group, length);
      test_conversions(group, length);
      test_gossip(group, length);
    }
    // The mismatch fails the group, even for a rank that is still in an earlier collective.
    for (++finished; finished < size;) std::this_thread::yield();
    if (size > 1) test_mismatch(group);
  });
}

void test_store() {
  constexpr int kSize = 3;
  constexpr size_t kLength = 4096, kBytes = kLength * sizeof(float);
  const auto file = Store::create_file(kSize, kSize, kBytes);
  std::atomic<int> ready = 0;
  on_every_rank(kSize, [&](int rank) {
    const auto meter = std::make_shared<Meter>(rank);
    Store store(file, rank, kSize, kBytes, meter);
    std::vector<float> own(kLength), fetched(kLength), newest(kSize);
    Collective call;
    add(call, own, fetched, DType::kFloat32);
    store.publish(call, 0);
    for (++ready; ready < kSize;) std::this_thread::yield();
    for (int version = 1; version < 2000; ++version) {
      const int peer = version % kSize;
      const int64_t number = store.fetch(call, peer, 0, 1);
      CHECK(number == fetched[0]);
      CHECK(fetched == std::vector<float>(kLength, fetched[0]) && fetched[0] >= newest[peer]);
      newest[peer] = fetched[0];
      own.assign(kLength, version);
      store.publish(call, version);
    }
    CHECK(meter->fetched().messages > 0 &&
          meter->fetched().bytes == meter->fetched().messages * kBytes);
  });
}

}  // namespace
}  // namespace shoal

int main() {
  shoal::test_kernels();
  shoal::test_store();
  const size_t topologies = shoal::next();
  for (size_t i = 0; i < topologies; ++i) shoal::test_topology();
  std::cout << topologies << " topologies passed\n";
}
