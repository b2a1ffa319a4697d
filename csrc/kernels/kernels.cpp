#include "kernels/kernels.h"

#include <cstdlib>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace shoal {

// One table for each build of loops.cpp.
extern const Kernels kernels_portable;
#if defined(__x86_64__)
extern const Kernels kernels_avx2, kernels_avx512;
#endif

namespace {

const Kernels& choose_kernels() {
  const char* wanted = std::getenv("SHOAL_INSTRUCTION_SET");
  if (wanted == nullptr || *wanted == '\0') return *available_kernels().front();
  std::string known;
  for (const Kernels* candidate : available_kernels()) {
    if (std::string_view(wanted) == candidate->instruction_set) return *candidate;
    known += concat(known.empty() ? "" : ", ", candidate->instruction_set);
  }
  throw Error(concat("SHOAL_INSTRUCTION_SET=", wanted, " cannot run here: use one of ", known));
}

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // MXCSR: flush to zero, denormals are zero
uint64_t read_control() { return _mm_getcsr(); }
void write_control(uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FPCR.FZ
uint64_t read_control() {
  uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void write_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
#error "Shoal builds for x86-64 and AArch64"
#endif

}  // namespace

const Reducer& Kernels::reducer(DType type, ReduceOp op) const {
  return reducers[numeric_index(type)][static_cast<size_t>(op)];
}

const std::vector<const Kernels*>& available_kernels() {
  static const std::vector<const Kernels*> available = [] {
    std::vector<const Kernels*> found;
#if defined(__x86_64__)
    // Every processor with AVX2 also has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        found.push_back(&kernels_avx512);
      }
      found.push_back(&kernels_avx2);
    }
#endif
    found.push_back(&kernels_portable);
    return found;
  }();
  return available;
}

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

KeepSubnormals::KeepSubnormals() : saved_(read_control()) {
  if (saved_ & kFlushBits) write_control(saved_ & ~kFlushBits);
}

KeepSubnormals::~KeepSubnormals() {
  if (saved_ & kFlushBits) write_control(saved_);
}

}  // namespace shoal
