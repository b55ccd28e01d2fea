#pragma once

#include "launcher/process/job_spec.hpp"

// The roles of this one program, which docs/architecture.md draws. Each gives an exit status.
namespace roundel::launcher {

/// Runs the user's command, and sends its output and its fate to roundelrun as status events.
int run_rank_shim();

/// Stands in for ssh. `arguments` are options, a host, and the words of a shell command.
int run_ssh_shim(const Words& arguments);

/// What ssh runs on another host: takes the job spec from standard input, and keeps the proxy.
int run_host_shim();

/// A host's host agent in an elastic job. `silence_timeout` is how long its liveness pipe may be silent.
int run_host_agent(const std::string& token, Time silence_timeout);

}  // namespace roundel::launcher
