// What each kernel does to one element. loops.cpp applies these on a CPU, and cuda/work.h on a GPU.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__CUDACC__)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define SHOAL_ELEMENT __host__ __device__ __forceinline__
#else
// Always inlined: loops.cpp is compiled once per instruction set, and the linker would otherwise
// keep a single out-of-line copy, possibly one that this processor cannot run.
#define SHOAL_ELEMENT inline __attribute__((always_inline))
#endif

namespace shoal::elements {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class... T>
struct Types {};
// In the order of DType.
using FloatingTypes = Types<Float16, BFloat16, float, double>;
using NumericTypes = Types<Float16, BFloat16, float, double, int8_t, int16_t, int32_t, int64_t,
                           uint8_t, uint16_t, uint32_t, uint64_t>;

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <class To, class From>
SHOAL_ELEMENT To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A select written as arithmetic, which compilers vectorise even around floating-point operations.
SHOAL_ELEMENT uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

SHOAL_ELEMENT float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// Drops the low kBits of `bits`, rounding to nearest and ties to even.
template <int kBits>
SHOAL_ELEMENT uint32_t round_off(uint32_t bits) {
  return (bits + (1u << (kBits - 1)) - 1 + (bits >> kBits & 1)) >> kBits;
}

// A GPU has an instruction for each of the next three, which gives the same numbers.
SHOAL_ELEMENT float to_float(Float16 x) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t normal = (magnitude << 13) + ((127 - 15) << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  const uint32_t special = (magnitude << 13) | 0x7f800000u;
  const uint32_t bits =
      select(magnitude < 0x400u, subnormal, select(magnitude < 0x7c00u, normal, special));
  return bit_cast<float>(bits | (x.bits & 0x8000u) << 16);
#endif
}

SHOAL_ELEMENT BFloat16 to_bfloat16(float x) {
#if defined(__CUDA_ARCH__)
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  const bool nan = (bits & 0x7fffffffu) > 0x7f800000u;
  return {static_cast<uint16_t>(select(nan, bits >> 16 | 0x40u, round_off<16>(bits)))};
#endif
}

SHOAL_ELEMENT Float16 to_float16(float x) {
#if defined(__CUDA_ARCH__)
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t magnitude = bit_cast<uint32_t>(x) & 0x7fffffffu;
  const uint32_t normal = round_off<13>(magnitude - ((127 - 15) << 23));
  // The spacing of floats above 0.5 is that of float16's subnormals, so the addition rounds.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  const uint32_t special = select(magnitude > 0x7f800000u, 0x7e00u, 0x7c00u);
  const uint32_t bits = select(magnitude < (127u - 14) << 23, subnormal,
                               select(magnitude < (127u + 16) << 23, normal, special));
  return {static_cast<uint16_t>(bits | (bit_cast<uint32_t>(x) >> 16 & 0x8000u))};
#endif
}

template <class To, class From>
SHOAL_ELEMENT To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (kIsHalf<From>) {
    return convert<To>(to_float(x));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return to_float16(static_cast<float>(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(static_cast<float>(x));
  } else {
    return static_cast<To>(x);
  }
}

template <class T>
using Arithmetic = std::conditional_t<kIsHalf<T>, float, T>;

// Integers wrap around, as NumPy's do; signed overflow would be undefined.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>,
                                    std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>, T>;

// Each reduction names the type, Partial, that its unfinished values are kept and sent in. A
// result is rounded to the element type once, however many workers it passed through.
template <class T>
struct Sum {
  using Partial = Arithmetic<T>;
  static SHOAL_ELEMENT Partial combine(Partial a, Partial b) {
    return static_cast<Wrapping<Partial>>(a) + static_cast<Wrapping<Partial>>(b);
  }
};

template <class T>
struct Prod {
  using Partial = Arithmetic<T>;
  static SHOAL_ELEMENT Partial combine(Partial a, Partial b) {
    return static_cast<Wrapping<Partial>>(a) * static_cast<Wrapping<Partial>>(b);
  }
};

// Min and Max propagate NaN.
template <class T>
struct Min {
  using Partial = Arithmetic<T>;
  static SHOAL_ELEMENT Partial combine(Partial a, Partial b) { return (b < a) | (b != b) ? b : a; }
};

template <class T>
struct Max {
  using Partial = Arithmetic<T>;
  static SHOAL_ELEMENT Partial combine(Partial a, Partial b) { return (b > a) | (b != b) ? b : a; }
};

// A sum in a type with room for it, divided at the end. bfloat16 spans all of float's range, so it
// needs double. Integer means are exact and round towards zero.
template <class T>
struct Mean {
  using Partial =
      std::conditional_t<std::is_integral_v<T>,
                         std::conditional_t<sizeof(T) == 8, __int128,
                                            std::conditional_t<sizeof(T) == 4, int64_t, int32_t>>,
                         std::conditional_t<std::is_same_v<T, BFloat16>, double, Arithmetic<T>>>;
  static SHOAL_ELEMENT Partial combine(Partial a, Partial b) { return a + b; }
  static SHOAL_ELEMENT Partial weigh(Partial x, Partial weight) { return x * weight; }
  static SHOAL_ELEMENT Partial divide(Partial sum, Partial weight) {
    if constexpr (std::is_integral_v<T> && sizeof(T) < 8) {
      // Exact, because the sum is below 2^53; unlike integer division, it has vector instructions.
      return static_cast<Partial>(static_cast<double>(sum) / static_cast<double>(weight));
    } else {
      return sum / weight;
    }
  }
};

// a x + b y. Integers round to nearest and saturate.
template <class T>
struct Blend {
  using Real = std::conditional_t<std::is_integral_v<T>, double, Arithmetic<T>>;
  // What x, y and the result are held in. A double has no room for a 64-bit integer.
  using Value = std::conditional_t<sizeof(T) == 8, T, Real>;

  static SHOAL_ELEMENT Value combine(Real a, Value x, Real b, Value y) {
    const Real value = a * x + b * y;
    if constexpr (!std::is_integral_v<T>) {
      return value;
    } else if constexpr (sizeof(T) < 8) {
      return saturate(std::rint(value));
    } else {
      constexpr double kRoom = 0x1p90;  // for a product in fixed point
      if (!(std::fabs(a * x) < kRoom && std::fabs(b * y) < kRoom)) {
        return saturate(static_cast<__int128>(std::fmin(std::fmax(value, -kRoom), kRoom)));
      }
      const __int128 sum = fixed_product(a, x) + fixed_product(b, y);
      return saturate((sum + 0x7fffffff + (sum >> 32 & 1)) >> 32);
    }
  }

 private:
  static constexpr T kLow = std::numeric_limits<T>::min(), kHigh = std::numeric_limits<T>::max();

  template <class Wide>
  static SHOAL_ELEMENT Wide saturate(Wide whole) {
    return whole > kLow ? (whole < kHigh ? whole : Wide{kHigh}) : Wide{kLow};
  }

  // In units of 2^-32. Each half of x is exact as a double, and fma gives a product's lost bits.
  static SHOAL_ELEMENT __int128 fixed_product(double coefficient, Value x) {
    const double halves[] = {(x >> 32) * 0x1p64, (x & 0xffffffff) * 0x1p32};
    __int128 sum = 0;
    for (const double half : halves) {
      const double product = coefficient * half;
      sum += static_cast<__int128>(product);
      sum += static_cast<__int128>(std::fma(coefficient, half, -product));
    }
    return sum;
  }
};

// A dot product is summed in double, in one order on every processor. The data is cut into strips.
// Lane l of a strip adds up the products at l, l + kLanes, and so on. Then all the lanes of all the
// strips are added pairwise.
struct Dot {
  static constexpr size_t kLanes = 32, kStrip = 1024;

  static SHOAL_ELEMENT double add(double lane, double x, double y) { return lane + x * y; }

  // Adds neighbours, then neighbouring sums, and so on, overwriting the values.
  static SHOAL_ELEMENT double pairwise(double* values, size_t count) {
    for (size_t stride = 1; stride < count; stride *= 2) {
      for (size_t i = 0; i + stride < count; i += 2 * stride) values[i] += values[i + stride];
    }
    return values[0];
  }

  // The same in registers, for a power of two.
  template <size_t kCount>
  static SHOAL_ELEMENT double pairwise(const double* values) {
    if constexpr (kCount == 1) {
      return values[0];
    } else {
      return pairwise<kCount / 2>(values) + pairwise<kCount / 2>(values + kCount / 2);
    }
  }
};

}  // namespace shoal::elements
