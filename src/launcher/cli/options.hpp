#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/elastic_flags.hpp"
#include "launcher/cli/env_flags.hpp"
#include "launcher/process/job_spec.hpp"

namespace roundel::launcher {

struct OutputOptions {
  bool prefix = true;
  bool timestamp = false;
  bool summary = false;
  /// The folder for each rank's output files, or empty.
  std::string directory;
};

struct Options {
  enum class Action { Run, DryRun, Help, Version, CheckBuild };

  Action action = Action::Run;
  /// Just the slots that the ranks take. In an elastic job, all that are listed.
  std::vector<HostInfo> hosts;
  /// Where the hosts came from, as text for messages.
  std::string hosts_source;
  Words command;
  Words ssh_options;
  Words interfaces;
  Words mpi_arguments;
  Settings settings;
  OutputOptions output;
  ElasticOptions elastic;
  /// The time between SIGTERM and SIGKILL. By default that depends on why the job is ended.
  std::optional<Time> grace_period;
  bool tcp_only = false;
  bool as_horovod = false;
  bool verbose = false;
};

/// Reads the files that the arguments name, too. Throws an Error on a bad command line.
Options parse_options(const Words& arguments);

}  // namespace roundel::launcher
