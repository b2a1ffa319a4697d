#pragma once

#include <pybind11/pybind11.h>

namespace shoal {

// Network, and what is made from one. Region and Group must have been defined.
void define_network(pybind11::module_& module);

}  // namespace shoal
