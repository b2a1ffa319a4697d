#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "names.h"

namespace shoal {

// The types after kUInt64 can be moved but not reduced.
enum class DType : uint8_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool,
  kComplex64,
  kComplex128,
};
inline constexpr std::string_view kDTypeNames[] = {
    "float16", "bfloat16", "float32", "float64", "int8", "int16",     "int32",     "int64",
    "uint8",   "uint16",   "uint32",  "uint64",  "bool", "complex64", "complex128"};
inline constexpr size_t kDTypeSizes[] = {2, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1, 8, 16};
inline constexpr size_t kFloatingDTypes = static_cast<size_t>(DType::kFloat64) + 1;
inline constexpr size_t kNumericDTypes = static_cast<size_t>(DType::kUInt64) + 1;

enum class ReduceOp : uint8_t { kSum, kMean, kMin, kMax, kProd };
inline constexpr std::string_view kReduceOpNames[] = {"sum", "mean", "min", "max", "prod"};
inline constexpr size_t kReduceOps = std::size(kReduceOpNames);

inline std::string_view name(DType type) { return kDTypeNames[static_cast<size_t>(type)]; }
inline std::string_view name(ReduceOp op) { return kReduceOpNames[static_cast<size_t>(op)]; }
inline size_t size_of(DType type) { return kDTypeSizes[static_cast<size_t>(type)]; }
inline bool is_floating(DType type) { return type <= DType::kFloat64; }

// A type's place in a table of kernels. Both throw if there is no kernel for it.
inline size_t numeric_index(DType type) {
  const auto index = static_cast<size_t>(type);
  if (index >= kNumericDTypes) {
    throw Error(concat("cannot reduce or blend ", name(type),
                       ": cast it to an integer or floating-point type"));
  }
  return index;
}
inline size_t floating_index(DType type) {
  if (!is_floating(type)) {
    throw Error(concat("dot products and casts take floating-point types, not ", name(type)));
  }
  return static_cast<size_t>(type);
}

inline DType parse_dtype(std::string_view text) {
  return parse<DType>(kDTypeNames, text, "data type");
}
inline ReduceOp parse_reduce_op(std::string_view text) {
  return parse<ReduceOp>(kReduceOpNames, text, "reduction");
}

}  // namespace shoal
