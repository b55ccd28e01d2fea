#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/process/job_spec.hpp"

// What Slurm and Kubeflow's MPI operator tell a job through its variables.
namespace roundel::launcher {

struct FoundHosts {
  std::vector<HostInfo> hosts;
  /// Where the hosts came from, worded to follow "the hosts come from" in a message.
  std::string source;
};

/// The hosts of a job whose command line names none: the scheduler's, or else this machine. They
/// have at least `ranks` slots. Throws an Error if the scheduler's are too few, or do not parse.
FoundHosts find_hosts(int ranks);

/// Whether this is a variable such as CUDA_VISIBLE_DEVICES, with the value that Slurm gave it for
/// this node alone.
bool is_schedulers_gpu_list(std::string_view name, const std::string& value);

}  // namespace roundel::launcher
