#include "updates/loops.h"

#include <cmath>

#include "vectorise.h"

#if defined(__x86_64__)
#define SHOAL_FOR_EACH_INSTRUCTION_SET __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SHOAL_FOR_EACH_INSTRUCTION_SET
#endif

namespace shoal::updates {
namespace {

struct Math {
  template <class T>
  static T sqrt(T x) {
    return std::sqrt(x);
  }
  template <class T>
  static T max(T a, T b) {
    return (a > b) | (a != a) ? a : b;  // NaN if either is, as in TensorFlow
  }
};

// By value, so that the stores cannot alias the task.
template <Rule kRule, bool kDecays, class T>
void loop(const Task<T> task, size_t begin, size_t end) {
  SHOAL_INDEPENDENT_ITERATIONS
  for (size_t i = begin; i < end; ++i) {
    T state[kMostStates];
    for (size_t k = 0; k < states_of(kRule); ++k) state[k] = task.before[k][i];
    apply<kRule, Math>(state, task.gradient[i], task.numbers, kDecays);
    for (size_t k = 0; k < states_of(kRule); ++k) task.after[k][i] = state[k];
  }
}

template <class T>
void choose(const Task<T>& task, size_t begin, size_t end) {
  with_rule(task.rule, [&](auto rule) {
    task.decays ? loop<rule, true>(task, begin, end) : loop<rule, false>(task, begin, end);
  });
}

// Flattened, or the loops would be compiled for the default set alone.
SHOAL_FOR_EACH_INSTRUCTION_SET __attribute__((flatten)) void run_float(const Task<float>& task,
                                                                       size_t begin, size_t end) {
  choose(task, begin, end);
}

}  // namespace

void run(const Task<float>& task, size_t begin, size_t end) { run_float(task, begin, end); }
void run(const Task<double>& task, size_t begin, size_t end) { choose(task, begin, end); }

}  // namespace shoal::updates
