// The fused kernels, on lists of Python's arrays. A list is checked whole before any of it changes.
#pragma once

#include <pybind11/numpy.h>

namespace shoal {

void blend_arrays(const pybind11::list& xs, const pybind11::list& ys, double a, double b);
pybind11::array dot_arrays(const pybind11::list& xs, const pybind11::list& ys);
pybind11::list cast_arrays(const pybind11::list& xs, std::string_view dtype);

}  // namespace shoal
