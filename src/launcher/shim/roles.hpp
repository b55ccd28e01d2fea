#pragma once

#include "launcher/process/job_spec.hpp"

// The roles of this one program, which docs/architecture.md draws. Each gives an exit status.
namespace roundel::launcher {

/// Runs the user's command, and sends its output and its fate to roundelrun as notices.
int supervise_rank();

/// Stands in for ssh. `arguments` are options, a host, and the words of a shell command.
int reach_host(const Words& arguments);

/// What ssh runs on another host: takes the plan from standard input, and keeps the proxy.
int keep_host();

/// A host's warden in an elastic job. `patience` is how long its lifeline may be silent.
int keep_memory(const std::string& token, Time patience);

}  // namespace roundel::launcher
