// The parts of shoal._native that have a file of their own. Call each once the classes that it
// takes have been bound.
#pragma once

#include <pybind11/pybind11.h>

namespace shoal {

void bind_network(pybind11::module_& module);          // takes Region and Group
void bind_virtual_network(pybind11::module_& module);  // takes SharedFile
void bind_bypass(pybind11::module_& module);           // takes Group

}  // namespace shoal
