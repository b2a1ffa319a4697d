#pragma once

#include <pybind11/pybind11.h>

namespace shoal {

void bind_bypass(pybind11::module_& module);

}  // namespace shoal
