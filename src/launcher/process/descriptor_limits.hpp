#pragma once

#include <vector>

#include "launcher/process/job_spec.hpp"

// These raise the limit on open files, for this process and for those that it starts.
namespace roundel::launcher {

/// For mpiexec, and for its proxy on a host. Throws an Error if the hard limit is too low.
void allow_descriptors_for_mpiexec(const std::vector<Host>& hosts);

/// Whether a rank needs a socket for each peer depends on the network, so this takes what it can.
void allow_descriptors_for_rank(int ranks);

}  // namespace roundel::launcher
