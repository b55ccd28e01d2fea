#pragma once

#include "launcher/job/job.hpp"

namespace roundel::launcher {

/// Starts one world after another, until one succeeds or a restart cannot help.
Outcome run_elastic(const Options& options, const std::string& payload, Terminal& terminal);

}  // namespace roundel::launcher
