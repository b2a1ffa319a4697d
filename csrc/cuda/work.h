// What one thread of each CUDA kernel does. It is plain C++, so the tests also run it on a CPU.
#pragma once

#include "cuda/launch.h"

#if defined(__CUDA_ARCH__)
#define SHOAL_UNROLLED _Pragma("unroll")
#define SHOAL_ROLLED _Pragma("unroll 1")  // saves registers, so that more blocks run at once
#else
#define SHOAL_UNROLLED
#define SHOAL_ROLLED
#endif

namespace shoal::cuda {

using namespace elements;

inline constexpr size_t kWidest = 16;  // bytes in one load or store

template <class T, size_t kLength>
struct alignas(kLength * sizeof(T) < kWidest ? kLength * sizeof(T) : kWidest) Pack {
  T values[kLength];
};

SHOAL_ELEMENT bool is_aligned(void* const* pointers, unsigned count) {
  uintptr_t bits = 0;
  for (unsigned i = 0; i < count; ++i) bits |= reinterpret_cast<uintptr_t>(pointers[i]);
  return bits % kWidest == 0;
}

// A thread's elements of a block's tile. In a whole, aligned tile they are kPacks packs of kPack.
// In any other they are single elements. Either way, neighbouring threads touch neighbouring bytes.
template <bool kWide, size_t kPack, size_t kPacks>
struct Share {
  static constexpr size_t kLength = kPack * kPacks;

  template <class Stored, class Value>
  SHOAL_ELEMENT void load(Value (&values)[kLength], const void* data) const {
    const Stored* tile = static_cast<const Stored*>(data) + start;
    if constexpr (kWide) {
      SHOAL_UNROLLED
      for (size_t p = 0; p < kPacks; ++p) {
        const auto pack = reinterpret_cast<const Pack<Stored, kPack>*>(tile)[p * kThreads + thread];
        SHOAL_UNROLLED
        for (size_t i = 0; i < kPack; ++i) values[p * kPack + i] = convert<Value>(pack.values[i]);
      }
    } else {
      SHOAL_UNROLLED
      for (unsigned i = 0; i < kLength; ++i) {
        const unsigned at = i * kThreads + thread;
        values[i] = convert<Value>(at < length ? tile[at] : Stored{});
      }
    }
  }

  template <class Stored, class Value>
  SHOAL_ELEMENT void store(void* data, const Value (&values)[kLength]) const {
    Stored* tile = static_cast<Stored*>(data) + start;
    if constexpr (kWide) {
      SHOAL_UNROLLED
      for (size_t p = 0; p < kPacks; ++p) {
        Pack<Stored, kPack> pack;
        SHOAL_UNROLLED
        for (size_t i = 0; i < kPack; ++i) pack.values[i] = convert<Stored>(values[p * kPack + i]);
        reinterpret_cast<Pack<Stored, kPack>*>(tile)[p * kThreads + thread] = pack;
      }
    } else {
      SHOAL_UNROLLED
      for (unsigned i = 0; i < kLength; ++i) {
        const unsigned at = i * kThreads + thread;
        if (at < length) tile[at] = convert<Stored>(values[i]);
      }
    }
  }

  size_t start;     // of the tile
  unsigned length;  // of the tile
  unsigned thread;
};

// A kernel that treats each element alike. Body::apply handles a Share.
template <class Body, size_t kElementSize, size_t kPacks = 2>
struct Elementwise {
  static constexpr size_t kPack = kWidest / kElementSize;
  static constexpr size_t kTile = kThreads * kPack * kPacks;

  static SHOAL_ELEMENT void run(const Launch& launch, unsigned block, unsigned thread) {
    const Task task = launch.task_of(block);
    const size_t start = task.block * kTile, left = task.count - start;
    const unsigned length = left < kTile ? left : kTile;
    if (length == kTile && is_aligned(task.pointers, launch.recipe.pointers)) {
      Body::apply(Share<true, kPack, kPacks>{start, length, thread}, launch.recipe, task.pointers);
    } else {
      Body::apply(Share<false, kPack, kPacks>{start, length, thread}, launch.recipe, task.pointers);
    }
  }
};

// Two loads in flight hide more of the memory's delay, where their values fit in the registers.
template <class T, class Value>
constexpr size_t kPacksOf = sizeof(T) >= 4 || std::is_same_v<Value, float> ? 2 : 1;

// Its pointers are two results, of which the second may be null, and the operands.
template <class T, class Op>
struct ReduceWork : Elementwise<ReduceWork<T, Op>, sizeof(T), kPacksOf<T, typename Op::Partial>> {
  using Partial = typename Op::Partial;
  static constexpr bool kMean = std::is_same_v<Op, Mean<T>>;

  template <class Share>
  static SHOAL_ELEMENT void apply(const Share& share, const Recipe& recipe, void* const* pointers) {
    Partial total[Share::kLength], next[Share::kLength];
    load(share, total, recipe, pointers + 2, 0);
    SHOAL_ROLLED
    for (unsigned k = 1; k + 2 < recipe.pointers; ++k) {
      load(share, next, recipe, pointers + 2, k);
      SHOAL_UNROLLED
      for (size_t i = 0; i < Share::kLength; ++i) total[i] = Op::combine(total[i], next[i]);
    }
    if constexpr (kMean) {
      if (recipe.finish) {
        const auto weight = static_cast<Partial>(recipe.total_weight);
        SHOAL_UNROLLED
        for (Partial& value : total) value = Op::divide(value, weight);
      }
    }
    SHOAL_ROLLED
    for (int r = 0; r < 2 && pointers[r]; ++r) {
      if (std::is_same_v<T, Partial> || recipe.finish) {
        share.template store<T>(pointers[r], total);
      } else {
        share.template store<Partial>(pointers[r], total);
      }
    }
  }

  template <class Share>
  static SHOAL_ELEMENT void load(const Share& share, Partial (&values)[Share::kLength],
                                 const Recipe& recipe, void* const* operands, unsigned k) {
    const bool partial = recipe.partial >> k & 1;
    if (std::is_same_v<T, Partial> || !partial) {
      share.template load<T>(values, operands[k]);
    } else {
      share.template load<Partial>(values, operands[k]);
    }
    if constexpr (kMean && !std::is_integral_v<T>) {
      const auto weight = static_cast<Partial>(partial ? 1 : recipe.weights[k]);
      SHOAL_UNROLLED
      for (Partial& value : values) value = Op::weigh(value, weight);
    }
  }
};

template <class T>
struct BlendWork : Elementwise<BlendWork<T>, sizeof(T), kPacksOf<T, typename Blend<T>::Value>> {
  template <class Share>
  static SHOAL_ELEMENT void apply(const Share& share, const Recipe& recipe, void* const* pointers) {
    typename Blend<T>::Value x[Share::kLength], y[Share::kLength];
    share.template load<T>(x, pointers[1]);
    share.template load<T>(y, pointers[2]);
    const typename Blend<T>::Real a = recipe.weights[0], b = recipe.weights[1];
    SHOAL_UNROLLED
    for (size_t i = 0; i < Share::kLength; ++i) x[i] = Blend<T>::combine(a, x[i], b, y[i]);
    share.template store<T>(pointers[0], x);
  }
};

// Without an operand, it writes zeros.
template <class To, class From>
struct CastWork
    : Elementwise<CastWork<To, From>, (sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From))> {
  template <class Share>
  static SHOAL_ELEMENT void apply(const Share& share, const Recipe& recipe, void* const* pointers) {
    From values[Share::kLength] = {};
    if (recipe.pointers == 2) share.template load<From>(values, pointers[1]);
    share.template store<To>(pointers[0], values);
  }
};

// The first step of a dot product. A thread sums a few lanes of one strip, and its block then adds
// the threads' sums pairwise. Its pointers are the result, x and y.
template <class T>
struct DotWork {
  static constexpr size_t kLanes = kWidest / sizeof(T), kThreadsPerStrip = Dot::kLanes / kLanes;
  static constexpr size_t kTile = kThreads / kThreadsPerStrip * Dot::kStrip;
  static constexpr size_t kRows = Dot::kStrip / Dot::kLanes, kRowsAtOnce = 4;

  static SHOAL_ELEMENT double run(const Launch& launch, unsigned block, unsigned thread) {
    const Task task = launch.task_of(block);
    const size_t strip = task.block * kTile + thread / kThreadsPerStrip * Dot::kStrip;
    const size_t first = strip + thread % kThreadsPerStrip * kLanes;
    const T* x = static_cast<const T*>(task.pointers[1]);
    const T* y = static_cast<const T*>(task.pointers[2]);
    double lanes[kLanes] = {};
    if (strip + Dot::kStrip <= task.count && is_aligned(task.pointers + 1, 2)) {
      if (x == y) {
        add_strip(lanes, x + first, x + first);  // which loads and widens each element once
      } else {
        add_strip(lanes, x + first, y + first);
      }
    } else {
      for (size_t row = 0, at = first; row < kRows && at < task.count; ++row, at += Dot::kLanes) {
        SHOAL_UNROLLED
        for (size_t i = 0; i < kLanes; ++i) {
          if (at + i < task.count) add(lanes[i], x[at + i], y[at + i]);
        }
      }
    }
    return Dot::pairwise<kLanes>(lanes);
  }

  static SHOAL_ELEMENT void add_strip(double (&lanes)[kLanes], const T* x, const T* y) {
    for (size_t row = 0; row < kRows; row += kRowsAtOnce) {
      Pack<T, kLanes> xs[kRowsAtOnce], ys[kRowsAtOnce];
      SHOAL_UNROLLED
      for (size_t r = 0; r < kRowsAtOnce; ++r) {
        xs[r] = *reinterpret_cast<const Pack<T, kLanes>*>(x + (row + r) * Dot::kLanes);
        ys[r] = *reinterpret_cast<const Pack<T, kLanes>*>(y + (row + r) * Dot::kLanes);
      }
      SHOAL_UNROLLED
      for (size_t r = 0; r < kRowsAtOnce; ++r) {
        SHOAL_UNROLLED
        for (size_t i = 0; i < kLanes; ++i) add(lanes[i], xs[r].values[i], ys[r].values[i]);
      }
    }
  }

  static SHOAL_ELEMENT void add(double& lane, T x, T y) {
    lane = Dot::add(lane, convert<double>(x), convert<double>(y));
  }
};

// The second step, with a block for each task. A thread's share of the first step's sums is a
// power of two long, which keeps the pairwise order.
SHOAL_ELEMENT double sum_of_blocks(const Launch& launch, double* sums, unsigned task,
                                   unsigned thread) {
  const size_t end = launch.first_blocks[task + 1];
  size_t begin = launch.first_blocks[task], share = 1;
  while (begin + share * kThreads < end) share *= 2;
  begin += share * thread;
  return begin < end ? Dot::pairwise(sums + begin, end - begin < share ? end - begin : share) : 0;
}

}  // namespace shoal::cuda
