#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "util/byte_count.hpp"
#include "util/log.hpp"

namespace roundel::detail {

constexpr std::string_view kLogLevelNames = "trace, debug, info, warning, error or fatal";

std::optional<LogLevel> parse_log_level(std::string_view text);
std::optional<bool> parse_switch(std::string_view text);

/// The environment variables of all settings.
std::vector<std::string> setting_variables();

/// The settings of docs/running.md. Ranks need not agree on any of them.
struct Config {
  std::size_t fusion_threshold = 128 * kMiB;
  /// If unset, it is this rank's share of the host's memory.
  std::optional<std::size_t> arena_size{};
  bool shared_memory = true;
  LogLevel log_level = LogLevel::Warning;
  bool log_time = false;
  // Zero switches each of these off.
  std::chrono::nanoseconds deadlock_timeout = std::chrono::seconds(30);
  std::chrono::nanoseconds peer_timeout = std::chrono::seconds(30);
  std::chrono::nanoseconds stall_warning = std::chrono::seconds(60);
  std::chrono::nanoseconds stall_timeout{};
  /// Only roundelrun uses this.
  std::chrono::nanoseconds start_timeout = std::chrono::seconds(30);
  /// The start timeout under other launchers. A scheduler may start its containers minutes apart.
  std::chrono::nanoseconds rendezvous_timeout = std::chrono::minutes(10);
  std::uint64_t verify_every = 0;
  bool tensorflow_staging = false;
  /// A path, or empty.
  std::string timeline{};
  std::size_t device_buffer = 128 * kMiB;
  bool reproducible = false;
  bool register_buckets = true;
  /// A path. If empty, the installed plugin is used.
  std::string cuda_plugin{};

  /// Throws an error that names the variable when a value does not parse.
  static Config from_environment();
};

}  // namespace roundel::detail
