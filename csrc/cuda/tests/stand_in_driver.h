#pragma once

#include <cstdint>

// A GPU's address is a host's with this bit set, which makes the processor refuse it.
inline constexpr uintptr_t kDeviceMark = uintptr_t{1} << 55;
