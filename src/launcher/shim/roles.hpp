#pragma once

#include "launcher/process/job_spec.hpp"

// The shim's modes; see docs/architecture.md. Each returns an exit status.
namespace roundel::launcher {

/// Runs the user's command, and sends its output and exit status to roundelrun as status events.
int run_rank_shim();

/// Stands in for ssh. `arguments` are options, a host, and the words of a shell command.
int run_ssh_shim(const Words& arguments);

/// What ssh runs on another host: reads the JobSpec from standard input, and runs MPI's proxy under
/// a reaper.
int run_host_shim();

/// A host's agent in an elastic job. It exits if its liveness pipe is silent for `silence_timeout`.
int run_host_agent(const std::string& token, Time silence_timeout);

}  // namespace roundel::launcher
