#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

struct HostInfo {
  std::string name;
  int slots = 1;

  bool operator==(const HostInfo&) const = default;
};

/// Everything that the job's processes need to know. It reaches other hosts inside the ssh
/// connection, so no shell and no MPI launcher parses the user's text, and it is encrypted on the
/// network.
struct JobSpec {
  /// Holds the path of this host's copy.
  static constexpr const char* kVariable = "ROUNDEL_INTERNAL_JOB_SPEC";
  /// Set for the ranks of an elastic job. Its lines hold `world`, `hands_over`, `commits`, this
  /// host's shared-memory folder and the state directory.
  static constexpr const char* kElasticVariable = "ROUNDEL_INTERNAL_ELASTIC";
  static constexpr const char* kMemoryPrefix = "/dev/shm/roundel-state-";

  /// Ranks fill these in order, and leave no slot empty.
  std::vector<HostInfo> hosts;
  Words command;
  std::string directory;
  /// As NAME=VALUE, for other hosts.
  Words environment;
  /// The network interfaces to use, as names and CIDR blocks.
  Words interfaces;
  Words ssh_options;
  std::int64_t peer_timeout_ns = 0;
  /// What the MPI launcher wants run on the host that this copy goes to.
  std::string proxy_command;
  /// The function of roundel.run(), or empty.
  std::string payload;

  /// Differs for each world.
  std::string run_id;
  /// MASTER_ADDR and MASTER_PORT. They are empty until the user or rank 0's host has chosen them.
  std::string master_address;
  std::string master_port;
  /// A file on the launcher's host to which the chosen address and port are written.
  std::string rendezvous_file;

  // Of an elastic job:
  /// The folder that each host's agent keeps.
  Words memories;
  std::string state_dir;
  int world = 0;
  /// How many failures the job has recovered from, and the most that it may recover from.
  int resets = 0;
  int reset_limit = 0;
  /// The commits that the world must find, as words "STATE:COMMIT".
  std::string commits;
  /// If set, the ranks only copy those commits to the new hosts, and do not train.
  bool hands_over = false;

  [[nodiscard]] std::string encode() const;
  static JobSpec decode(std::string_view bytes);
  /// Reads the job spec from the file that kVariable names.
  static JobSpec inherited();

  [[nodiscard]] int size() const;
  /// The index of each rank's host.
  [[nodiscard]] std::vector<int> host_of_ranks() const;
  [[nodiscard]] bool has_rendezvous() const {
    return !master_address.empty() && !master_port.empty();
  }
  [[nodiscard]] Time peer_timeout() const { return Time(peer_timeout_ns); }
  /// How often each process sends a heartbeat.
  [[nodiscard]] Time heartbeat_period() const;
};

}  // namespace roundel::launcher
