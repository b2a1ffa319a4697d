#pragma once

#include <pybind11/pybind11.h>

namespace shoal {

void bind_virtual_network(pybind11::module_& module);

}  // namespace shoal
