#pragma once

#include "launcher/job/job.hpp"

namespace roundel::launcher {

/// Starts one world after another, until one ends well or there is no point in another.
Outcome run_elastic(const Options& options, const std::string& payload, Terminal& terminal);

}  // namespace roundel::launcher
