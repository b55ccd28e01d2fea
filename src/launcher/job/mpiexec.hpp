#pragma once

#include <string>
#include <vector>

#include "launcher/cli/options.hpp"

// All that differs between MPICH's launcher and Open MPI's.
namespace roundel::launcher {

/// The contents of the hostfile for mpiexec.
std::string list_for_mpiexec(const std::vector<HostInfo>& hosts);

/// `address` is where other hosts reach this one, or empty if that is not known.
Words mpiexec_command(const Options& options, const std::string& hostfile,
                      const std::string& address);

/// Sets the variables that make the ranks load the MPI library that matches this mpiexec.
void pass_mpi_to_ranks();

/// Sets the variables that restrict MPI's network traffic to TCP.
void restrict_to_tcp();

}  // namespace roundel::launcher
