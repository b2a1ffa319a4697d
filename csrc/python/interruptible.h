#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <optional>

#include "transport/transport.h"

namespace shoal {

// Runs `wait` without the GIL. It is given a test that runs Python's signal handlers, so Ctrl-C
// ends the wait and raises what the handler raised.
template <class Wait>
void interruptible(const Wait& wait) {
  std::optional<pybind11::error_already_set> interruption;
  const Cancelled cancelled = [&] {
    // Only the main thread runs handlers, and another must not take the GIL while Python exits.
    if (gettid() != getpid()) return false;
    const pybind11::gil_scoped_acquire gil;
    if (!interruption && PyErr_CheckSignals() != 0) interruption.emplace();
    return interruption.has_value();
  };
  try {
    const pybind11::gil_scoped_release released;
    wait(cancelled);
  } catch (const Error&) {
    if (!interruption) throw;
  }
  if (interruption) throw *interruption;
}

}  // namespace shoal
