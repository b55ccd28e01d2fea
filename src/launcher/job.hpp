#pragma once

#include "launcher/options.hpp"

namespace roundel::launcher {

/// Runs mpiexec and watches the ranks until nothing of the job is left. Gives the exit status.
int run_job(const Options& options, const Plan& plan, const Words& mpiexec, Time start_timeout);

}  // namespace roundel::launcher
