#pragma once

#include "launcher/cli/options.hpp"

namespace roundel::launcher {

/// Turns the options into variables and a job spec, and runs or describes the job. Returns the
/// status.
int launch(const Options& options);

}  // namespace roundel::launcher
