#pragma once

#include "launcher/cli/options.hpp"

namespace roundel::launcher {

/// Makes --state-dir this job's, or throws an Error if it is another's. No other job can take it
/// while the descriptor is open.
Descriptor claim_state_dir(const Options& options);

}  // namespace roundel::launcher
