// Compiled once for each instruction set, which SHOAL_TABLE and SHOAL_INSTRUCTION_SET name. The
// loops work on blocks of a fixed length that the compiler keeps in vector registers.
#include "kernels/elements.h"
#include "kernels/kernels.h"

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
  if constexpr (std::is_same_v<From, Float16>) {
    for (; i + 16 <= n; i += 16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i));
      _mm512_storeu_ps(to + i, _mm512_maskz_cvtph_ps(0xffff, halves));
    }
  } else if constexpr (std::is_same_v<To, Float16>) {
    for (; i + 16 <= n; i += 16) {
      const __m256i halves = _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(from + i), 0);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), halves);
    }
  }
#elif defined(__F16C__)
  if constexpr (std::is_same_v<From, Float16>) {
    for (; i + 8 <= n; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
  } else if constexpr (std::is_same_v<To, Float16>) {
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

  static void run(const Reduction& given) {
    const Reduction task = given;  // a local copy, which the stores cannot alias
    size_t at = 0;
    for (; at + kBlock<Partial> <= task.count; at += kBlock<Partial>) {
      block(task, at, kBlock<Partial>);
    }
    if (at < task.count) block(task, at, task.count - at);
  }

  static constexpr Reducer kReducer = {run, sizeof(Partial)};
};

template <class T, class Real = typename Blend<T>::Real>
SHOAL_ELEMENT void blend_block(T* result, Real a, const T* x, Real b, const T* y, size_t n) {
  Real left[kBlock<Real>], right[kBlock<Real>];
  convert_block(left, x, n);
  convert_block(right, y, n);
  for (size_t i = 0; i < n; ++i) left[i] = Blend<T>::combine(a, left[i], b, right[i]);
  convert_block(result, left, n);
}

template <class T>
void run_blend(void* result, double a, const void* x, double b, const void* y, size_t count) {
  constexpr size_t kLength = kBlock<typename Blend<T>::Real>;
  const auto block = [&](size_t at, size_t n) __attribute__((always_inline)) {
    blend_block<T, typename Blend<T>::Real>(static_cast<T*>(result) + at, a,
                                            static_cast<const T*>(x) + at, b,
                                            static_cast<const T*>(y) + at, n);
  };
  size_t at = 0;
  for (; at + kLength <= count; at += kLength) block(at, kLength);
  if (at < count) block(at, count - at);
}

template <class... T>
constexpr Kernels table() {
  static_assert(sizeof...(T) == kNumericDTypes);
  return {SHOAL_INSTRUCTION_SET,
          {{Reduce<T, Sum<T>>::kReducer, Reduce<T, Mean<T>>::kReducer, Reduce<T, Min<T>>::kReducer,
            Reduce<T, Max<T>>::kReducer, Reduce<T, Prod<T>>::kReducer}...},
          {run_blend<T>...}};
}

}  // namespace

// Built at compile time: start-up code in this file could use instructions the processor lacks.
extern constexpr Kernels SHOAL_TABLE =
    table<Float16, BFloat16, float, double, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t,
          uint32_t, uint64_t>();

}  // namespace shoal
