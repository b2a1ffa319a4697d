// Enumerations cross into Python and TensorFlow by name, so each is listed once, in C++.
#pragma once

#include <string_view>

#include "error.h"

namespace shoal {

// `names` lists the values of Enum in order.
template <class Enum, size_t N>
Enum parse(const std::string_view (&names)[N], std::string_view name, const char* what) {
  for (size_t i = 0; i < N; ++i) {
    if (names[i] == name) return static_cast<Enum>(i);
  }
  std::string known;
  for (std::string_view option : names) known += concat(known.empty() ? "" : ", ", option);
  throw Error(concat("unknown ", what, " '", name, "': use one of ", known));
}

}  // namespace shoal
