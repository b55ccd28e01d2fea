#pragma once

#include <vector>

#include "launcher/process/job_spec.hpp"

namespace roundel::launcher {

/// Raises the limit on open files for mpiexec, and for its proxy on a host. Throws an Error if the
/// hard limit is too low.
void allow_descriptors_for_mpiexec(const std::vector<HostInfo>& hosts);

}  // namespace roundel::launcher
