// Compiled once for each instruction set, which SHOAL_TABLE and SHOAL_INSTRUCTION_SET name. The
// loops are written so that the compiler vectorises them.
#include "kernels/elements.h"
#include "kernels/kernels.h"
#include "vectorise.h"

#if defined(__F16C__)
#include <immintrin.h>
#endif

namespace shoal {
namespace {

using namespace elements;

template <class T>
constexpr size_t kBlock = 256 / sizeof(T);

template <class To, class From>
SHOAL_ELEMENT void convert_block(To* __restrict to, const From* __restrict from, size_t n) {
  size_t i = 0;
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<From, Float16> && std::is_same_v<To, float>) {
    for (; i + 16 <= n; i += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i));
      _mm512_storeu_ps(to + i, _mm512_maskz_cvtph_ps(0xffff, halves));
    }
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Float16>) {
    for (; i + 16 <= n; i += 16) {
      const __m256i halves = _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(from + i), 0);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), halves);
    }
  }
#elif defined(__F16C__)
  if constexpr (std::is_same_v<From, Float16> && std::is_same_v<To, float>) {
    for (; i + 8 <= n; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Float16>) {
    for (; i + 8 <= n; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
  }
#endif
  for (; i < n; ++i) to[i] = convert<To>(from[i]);
}

template <class T, class Op>
struct Reduce {
  using Partial = typename Op::Partial;
  static constexpr bool kMean = std::is_same_v<Op, Mean<T>>;

  static SHOAL_ELEMENT void load(Partial* values, const Operand& operand, size_t at, size_t n) {
    if (!std::is_same_v<T, Partial> && operand.partial) {
      convert_block(values, static_cast<const Partial*>(operand.data) + at, n);
    } else {
      convert_block(values, static_cast<const T*>(operand.data) + at, n);
    }
    // An integer's weight is 0 or 1, and operands of weight 0 are left out.
    if constexpr (kMean && !std::is_integral_v<T>) {
      if (!operand.partial && operand.weight != 1) {
        const auto weight = static_cast<Partial>(operand.weight);
        for (size_t i = 0; i < n; ++i) values[i] = Op::weigh(values[i], weight);
      }
    }
  }

  template <class Stored>
  static SHOAL_ELEMENT void store(const Reduction& task, const Partial* values, size_t at,
                                  size_t n) {
    convert_block(static_cast<Stored*>(task.results[0]) + at, values, n);
    if (task.results[1]) convert_block(static_cast<Stored*>(task.results[1]) + at, values, n);
  }

  static SHOAL_ELEMENT void block(const Reduction& task, size_t at, size_t n) {
    Partial total[kBlock<Partial>], next[kBlock<Partial>];
    load(total, task.operands[0], at, n);
    for (size_t k = 1; k < task.operand_count; ++k) {
      load(next, task.operands[k], at, n);
      for (size_t i = 0; i < n; ++i) total[i] = Op::combine(total[i], next[i]);
    }
    if (!task.finish) return store<Partial>(task, total, at, n);
    if constexpr (kMean) {
      const auto weight = static_cast<Partial>(task.total_weight);
      for (size_t i = 0; i < n; ++i) total[i] = Op::divide(total[i], weight);
    }
    store<T>(task, total, at, n);
  }

  // With the number of operands known, values go from load to store without leaving registers.
  template <size_t kOperands, bool kTwoResults, bool kDivide>
  static void fused(const Reduction& task) {
    const T* inputs[kOperands];
    T weights[kOperands];
    for (size_t k = 0; k < kOperands; ++k) {
      inputs[k] = static_cast<const T*>(task.operands[k].data);
      weights[k] = task.operands[k].partial ? 1 : task.operands[k].weight;
    }
    const auto term = [&](size_t k, size_t i) __attribute__((always_inline)) {
      if constexpr (kMean) return Op::weigh(inputs[k][i], weights[k]);
      return inputs[k][i];
    };
    T *first = static_cast<T*>(task.results[0]), *second = static_cast<T*>(task.results[1]);
    const T total_weight = task.total_weight;
    SHOAL_INDEPENDENT_ITERATIONS
    for (size_t i = 0, n = task.count; i < n; ++i) {
      T total = Op::combine(term(0, i), term(1, i));  // no loop: GCC would keep it for Min and Max
      if constexpr (kOperands > 2) total = Op::combine(total, term(2, i));
      if constexpr (kOperands > 3) total = Op::combine(total, term(3, i));
      if constexpr (kDivide) total = Op::divide(total, total_weight);
      first[i] = total;
      if constexpr (kTwoResults) second[i] = total;
    }
  }

  template <size_t kOperands>
  static void fused(const Reduction& task) {
    if (kMean && task.finish) {
      return task.results[1] ? fused<kOperands, true, kMean>(task)
                             : fused<kOperands, false, kMean>(task);
    }
    task.results[1] ? fused<kOperands, true, false>(task) : fused<kOperands, false, false>(task);
  }

  static void run(const Reduction& given) {
    const Reduction task = given;  // a local copy, which the stores cannot alias
    if constexpr (std::is_floating_point_v<T>) {
      if (task.operand_count == 2) return fused<2>(task);
      if (task.operand_count == 3) return fused<3>(task);
      if (task.operand_count == 4) return fused<4>(task);
    } else if constexpr (std::is_same_v<T, Partial>) {
      if (task.operand_count == 2) return fused<2>(task);
    }
    size_t at = 0;
    for (; at + kBlock<Partial> <= task.count; at += kBlock<Partial>) {
      block(task, at, kBlock<Partial>);
    }
    if (at < task.count) block(task, at, task.count - at);
  }

  static constexpr Reducer kReducer = {run, sizeof(Partial)};
};

template <class T>
void run_blend(void* result, double a, const void* x, double b, const void* y, size_t count) {
  using Value = typename Blend<T>::Value;
  T* out = static_cast<T*>(result);
  const T *left = static_cast<const T*>(x), *right = static_cast<const T*>(y);
  size_t at = 0;
  if constexpr (std::is_same_v<T, Float16>) {  // in blocks, to use the conversion instructions
    constexpr size_t n = kBlock<Value>;
    for (; at + n <= count; at += n) {
      Value xs[n], ys[n];
      convert_block(xs, left + at, n);
      convert_block(ys, right + at, n);
      for (size_t i = 0; i < n; ++i) xs[i] = Blend<T>::combine(a, xs[i], b, ys[i]);
      convert_block(out + at, xs, n);
    }
  }
  SHOAL_INDEPENDENT_ITERATIONS
  for (size_t i = at; i < count; ++i) {
    out[i] = convert<T>(Blend<T>::combine(a, convert<Value>(left[i]), b, convert<Value>(right[i])));
  }
}

template <class T>
SHOAL_ELEMENT void add_row(double* lanes, const T* x, const T* y, size_t n) {
  Arithmetic<T> xs[Dot::kLanes], ys[Dot::kLanes];
  if constexpr (kIsHalf<T>) {
    convert_block(xs, x, n);
    convert_block(ys, y, n);
    add_row(lanes, xs, ys, n);
  } else {
    for (size_t i = 0; i < n; ++i) lanes[i] = Dot::add(lanes[i], x[i], y[i]);
  }
}

template <class T, bool kSquare>
double sum_strips(const T* x, const T* y, size_t count) {
  if (count > Dot::kStrip) {
    size_t half = Dot::kStrip;
    while (2 * half < count) half *= 2;
    const double first = sum_strips<T, kSquare>(x, y, half);
    return first + sum_strips<T, kSquare>(x + half, y + half, count - half);
  }
  if constexpr (kSquare) y = x;  // so that each element is loaded and widened once
  double lanes[Dot::kLanes] = {};
  size_t at = 0;
  for (; at + Dot::kLanes <= count; at += Dot::kLanes) add_row(lanes, x + at, y + at, Dot::kLanes);
  add_row(lanes, x + at, y + at, count - at);
  return Dot::pairwise<Dot::kLanes>(lanes);
}

template <class T>
double run_dot(const void* x, const void* y, size_t count) {
  const auto sum = x == y ? sum_strips<T, true> : sum_strips<T, false>;
  return sum(static_cast<const T*>(x), static_cast<const T*>(y), count);
}

template <class To, class From>
void run_cast(void* result, const void* x, size_t count) {
  convert_block(static_cast<To*>(result), static_cast<const From*>(x), count);
}

typedef char Vector __attribute__((vector_size(32), aligned(1), may_alias));

// For a segment's length memcpy uses `rep movsb`, which on Zen 3 is much slower at some offsets.
void run_copy(void* result, const void* x, size_t bytes) {
  constexpr size_t kLine = 64, kLeast = 2 << 10, kMost = 1 << 20;
  auto* const to = static_cast<char*>(result);
  const auto* const from = static_cast<const char*>(x);
  size_t at = 0;
  if (bytes >= kLeast && bytes <= kMost) {
    memcpy(to, from, kLine);
    for (at = -reinterpret_cast<uintptr_t>(to) % kLine; at + kLine <= bytes; at += kLine) {
      for (size_t part = at; part < at + kLine; part += sizeof(Vector)) {
        *reinterpret_cast<Vector*>(to + part) = *reinterpret_cast<const Vector*>(from + part);
      }
      asm volatile("");  // or the compiler would turn the loop into memcpy
    }
  }
  memcpy(to + at, from + at, bytes - at);
}

template <class... T, class... F>
constexpr Kernels table(Types<T...>, Types<F...>) {
  static_assert(sizeof...(T) == kNumericDTypes && sizeof...(F) == kFloatingDTypes);
  return {
      SHOAL_INSTRUCTION_SET,
      {{Reduce<T, Sum<T>>::kReducer, Reduce<T, Mean<T>>::kReducer, Reduce<T, Min<T>>::kReducer,
        Reduce<T, Max<T>>::kReducer, Reduce<T, Prod<T>>::kReducer}...},
      {run_blend<T>...},
      {run_dot<F>...},
      {{run_cast<F, Float16>, run_cast<F, BFloat16>, run_cast<F, float>, run_cast<F, double>}...},
      run_copy};
}

}  // namespace

// Built at compile time: start-up code in this file could use instructions the processor lacks.
extern constexpr Kernels SHOAL_TABLE = table(NumericTypes{}, FloatingTypes{});

}  // namespace shoal
