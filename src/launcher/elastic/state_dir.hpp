#pragma once

#include "launcher/cli/options.hpp"

namespace roundel::launcher {

/// Locks --state-dir for this job, until the descriptor is closed. Throws an Error if the folder
/// belongs to another job.
Descriptor claim_state_dir(const Options& options);

}  // namespace roundel::launcher
