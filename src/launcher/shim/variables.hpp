#pragma once

#include "launcher/process/job_spec.hpp"

namespace roundel::launcher {

/// This process's rank, as the MPI launcher gives it.
int launched_rank();

/// Sets the variables that differ from rank to rank, or from host to host.
void set_rank_variables(const JobSpec& spec, int rank);

}  // namespace roundel::launcher
