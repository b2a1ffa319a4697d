// The steady clock, which all the processes of a host share.
#pragma once

#include <chrono>
#include <limits>

namespace shoal {

using Clock = std::chrono::steady_clock;
using Nanoseconds = std::chrono::nanoseconds;
using Seconds = std::chrono::duration<double>;

// Times as seconds on that clock.
inline constexpr double kNever = std::numeric_limits<double>::infinity();
inline double now() { return Seconds(Clock::now().time_since_epoch()).count(); }

}  // namespace shoal
