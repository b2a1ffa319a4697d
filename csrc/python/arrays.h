// NumPy arrays as native buffers.
#pragma once

#include <pybind11/numpy.h>

#include "collectives/collective.h"

namespace shoal {

DType element_type(const pybind11::array& array);

// Throws unless native code can write to `array` as one block.
void require_writable(const pybind11::array& array, const char* what);

// `array`, or a copy of it if native code cannot read it as one block.
pybind11::array readable(pybind11::array array);

// Whether the arrays share memory without being the same elements.
bool partly_overlap(const pybind11::array& a, const pybind11::array& b);

// A collective on arrays, which it keeps alive.
struct ArrayCall {
  // `output` is an array or None. Returns the array that will hold the result.
  pybind11::array add(pybind11::array input, pybind11::handle output, int group_size);

  // Throws if writing one array of a list would change another.
  void require_separate(int group_size) const;

  Collective collective;
  std::vector<pybind11::object> arrays;
};

}  // namespace shoal
