// Checks that the GPU's kernels give the CPU's bits. It is built for CUDA and for emulated.cpp.
#include <functional>
#include <iostream>
#include <random>

#include "cuda/batching.h"

namespace shoal::cuda {
namespace {

constexpr Device kGpu = {0, nullptr};

size_t checks = 0;

void require(bool condition, const std::string& what) {
  ++checks;
  if (!condition) throw Error(concat("failed: ", what));
}

// A queue and its buffers. Each buffer ends where its allocation ends, for the sanitizers.
class Bench {
 public:
  using Bytes = std::vector<uint8_t>;

  // Unless `wild`, floating-point data is finite and below 2, so that every term of a sum counts.
  Bench(const Device& device, bool wild)
      : queue(Queue::open(device)), device_(device), wild_(wild) {}

  // Random elements, starting `skip` elements after an aligned address.
  std::byte* buffer(DType type, size_t count, size_t skip = 0) {
    Bytes bytes(std::max<size_t>(skip + count, 1) * size_of(type));
    for (uint8_t& byte : bytes) byte = random_() >> 8;
    if (is_floating(type) && !wild_) {
      for (size_t top = size_of(type) - 1; top < bytes.size(); top += size_of(type)) {
        bytes[top] = (bytes[top] & 0x83) | 0x3c;
      }
    }
    const Buffer& made =
        buffers_.emplace_back(Buffer{allocate(device_, bytes.size()), bytes.size(), type});
    transfer(device_, made.memory.get(), bytes.data(), bytes.size());
    return made.memory.get() + skip * size_of(type);
  }

  // Every buffer, with all NaNs made alike: which one survives is not defined.
  std::vector<Bytes> contents() {
    queue->finish();
    std::vector<Bytes> all;
    for (const auto& [memory, length, type] : buffers_) {
      Bytes& bytes = all.emplace_back(length);
      transfer(device_, bytes.data(), memory.get(), length);
      if (!is_floating(type)) continue;
      std::vector<double> values(length / size_of(type));
      const auto host = Queue::open({});
      host->cast(DType::kFloat64, values.data(), type, bytes.data(), values.size());
      for (size_t i = 0; i < values.size(); ++i) {
        if (std::isnan(values[i])) std::memset(&bytes[i * size_of(type)], 0xff, size_of(type));
      }
    }
    return all;
  }

  std::unique_ptr<Queue> queue;

 private:
  struct Buffer {
    Memory memory;
    size_t bytes;
    DType type;
  };

  const Device device_;
  const bool wild_;
  std::minstd_rand random_;
  std::vector<Buffer> buffers_;
};

void compare(const std::string& what, const std::function<void(Bench&)>& body) {
  for (const bool wild : {false, true}) {
    Bench expected({}, wild), actual(kGpu, wild);
    body(expected);
    body(actual);
    require(expected.contents() == actual.contents(), concat(what, wild ? " on any bits" : ""));
  }
}

// A list with empty, short, whole-tile and ragged tensors, aligned and not.
struct Shape {
  size_t count, skip;
};
constexpr Shape kShapes[] = {{1, 0}, {0, 0}, {4096, 0}, {333, 1}, {9001, 0}, {8200, 3}};

// Two operands make a partial value, which joins the others in a result that overwrites one.
void test_reduction(DType type, ReduceOp op, size_t operand_count) {
  const size_t partial_size = kernels().reducer(type, op).partial_size;
  const DType partial_type = !is_floating(type)  ? DType::kInt64
                             : partial_size == 4 ? DType::kFloat32
                                                 : DType::kFloat64;
  compare(concat(name(op), " of ", operand_count, " ", name(type)), [&](Bench& bench) {
    std::vector<std::vector<Operand>> lists;
    for (const auto [count, skip] : kShapes) {
      std::vector<Operand>& operands = lists.emplace_back();
      for (size_t k = 0; k < operand_count; ++k) {
        const double weight = is_floating(type) ? 1 + 0.7 * k : 1;
        operands.push_back({bench.buffer(type, count, k % 2 * skip), false, weight});
      }
      void* partial =
          bench.buffer(partial_type, (count * partial_size + 7) / 8 * 8 / size_of(partial_type));
      bench.queue->reduce(type, op, {operands.data(), 2, {partial, nullptr}, count, false, 0});
      operands[1] = {partial, true, 2};
    }
    bench.queue->flush();
    for (size_t i = 0; i < lists.size(); ++i) {
      const size_t count = kShapes[i].count;
      void* const results[] = {const_cast<void*>(lists[i].back().data), bench.buffer(type, count)};
      bench.queue->reduce(type, op,
                          {&lists[i][1],
                           operand_count - 1,
                           {results[0], results[1]},
                           count,
                           true,
                           1.0 * operand_count});
    }
  });
}

void test_blend(DType type, double a, double b) {
  compare(concat("blend of ", name(type), " by ", a, " and ", b), [&](Bench& bench) {
    for (const auto [count, skip] : kShapes) {
      void* x = bench.buffer(type, count);
      bench.queue->blend(type, x, a, x, b, bench.buffer(type, count, skip), count);
    }
  });
}

void test_dots(DType type) {
  compare(concat("dot of ", name(type)), [&](Bench& bench) {
    const auto add = [&](size_t count, size_t skip) {
      const void *x = bench.buffer(type, count), *y = bench.buffer(type, count, skip);
      auto* results = reinterpret_cast<double*>(bench.buffer(DType::kFloat64, 2));
      bench.queue->dot(type, results, x, y, count);
      bench.queue->dot(type, results + 1, x, x, count);
    };
    for (const auto [count, skip] : kShapes) add(count, skip);
    add(200'003, 1);
    if (type == DType::kFloat64) add(300 * DotWork<double>::kTile + 5, 0);  // over kThreads blocks
  });
}

void test_cast(DType to, DType from) {
  compare(concat("cast from ", name(from), " to ", name(to)), [&](Bench& bench) {
    const auto add = [&](size_t count, size_t skip) {
      void* result = bench.buffer(to, count, skip);
      bench.queue->cast(to, result, from, bench.buffer(from, count), count);
    };
    for (const auto [count, skip] : kShapes) add(count, skip);
    add(300'000, 0);
  });
}

void test_moves() {
  compare("copy and clear", [](Bench& bench) {
    for (const auto [count, skip] : kShapes) {
      for (const DType type : {DType::kUInt8, DType::kInt32}) {
        void* result = bench.buffer(type, count, skip);
        bench.queue->copy(result, bench.buffer(type, count), count * size_of(type));
        bench.queue->clear(bench.buffer(type, count, skip), count * size_of(type));
      }
    }
  });
}

struct CountingLauncher {
  static inline size_t launches = 0;

  explicit CountingLauncher(const Device&) {}
  template <class Work>
  void elementwise(const Launch&) {
    ++launches;
  }
  template <class Work>
  void dot(const Launch&) {}
  void wait() {}
};

void test_list(size_t tensors, size_t launches) {
  const auto blend_list = [&](Bench& bench) {
    for (size_t count = 7; count <= 7 * tensors; count += 7) {
      void *x = bench.buffer(DType::kFloat32, count), *y = bench.buffer(DType::kFloat32, count);
      bench.queue->blend(DType::kFloat32, x, 0.9, x, 0.1, y, count);
    }
    bench.queue->flush();
  };
  compare(concat("blend of ", tensors, " tensors"), blend_list);
  Bench counting({}, false);
  counting.queue = std::make_unique<BatchingQueue<CountingLauncher>>(kGpu);
  CountingLauncher::launches = 0;
  blend_list(counting);
  require(CountingLauncher::launches == launches, concat(tensors, " tensors in few launches"));
}

void test_64_bit_lengths() {
  constexpr size_t kLength = (size_t{1} << 32) + 1000;
  const Memory x = allocate(kGpu, kLength);
  Bench::Bytes tail(1000, 21);
  transfer(kGpu, x.get() + kLength - tail.size(), tail.data(), tail.size());
  const auto queue = Queue::open(kGpu);
  queue->blend(DType::kUInt8, x.get(), 1, x.get(), 1, x.get(), kLength);
  queue->flush();
  transfer(kGpu, tail.data(), x.get() + kLength - tail.size(), tail.size());
  require(tail == Bench::Bytes(1000, 42), "a blend reaches past element 2^32");
}

void test_all() {
  for (size_t index = 0; index < kNumericDTypes; ++index) {
    const auto type = static_cast<DType>(index);
    for (size_t op = 0; op < kReduceOps; ++op) test_reduction(type, static_cast<ReduceOp>(op), 4);
    test_blend(type, 0.9, 0.1);
    test_blend(type, 1.5, -2);
    test_blend(type, 1e30, 1);
    if (!is_floating(type)) continue;
    test_dots(type);
    for (size_t to = 0; to < kFloatingDTypes; ++to) test_cast(static_cast<DType>(to), type);
  }
  test_reduction(DType::kFloat32, ReduceOp::kMean, Recipe::kMaxOperands + 1);
  test_moves();
  test_list(161, 1);
  test_list(1000, 6);
  test_64_bit_lengths();
}

}  // namespace
}  // namespace shoal::cuda

int main() try {
  shoal::cuda::test_all();
  std::cout << shoal::cuda::checks << " checks passed\n";
} catch (const shoal::Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
