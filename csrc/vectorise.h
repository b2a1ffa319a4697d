#pragma once

// Before a loop whose every result either is an operand or overlaps none.
#if defined(__clang__)
#define SHOAL_INDEPENDENT_ITERATIONS _Pragma("clang loop vectorize(assume_safety)")
#else
#define SHOAL_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif
