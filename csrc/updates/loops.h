// An optimizer's update in one pass over a variable, its slots and its gradient.
#pragma once

#include "updates/rules.h"

namespace shoal::updates {

// Each array of `after` either is that of `before` or overlaps nothing.
template <class T>
struct Task {
  Rule rule;
  bool decays;
  Numbers<T> numbers;
  const T* gradient;
  const T* before[kMostStates];
  T* after[kMostStates];
};

void run(const Task<float>& task, size_t begin, size_t end);
void run(const Task<double>& task, size_t begin, size_t end);

}  // namespace shoal::updates
