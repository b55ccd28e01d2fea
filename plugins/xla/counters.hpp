// Step counters, for computations that have no variable in which to count.
#pragma once

#include <cstdint>

#include "xla/frame.hpp"

namespace roundel::xla {

/// Numbers past the last counter wrap around. Adapters read and reset them between computations.
std::int32_t& counter(std::uint32_t number);

/// Adds 1 to the counter that the attribute `counter` names, and returns it as an int32.
void count(const Frame& frame);

}  // namespace roundel::xla
