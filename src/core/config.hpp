#pragma once

#include <cstddef>
#include <optional>

#include "core/byte_count.hpp"
#include "core/log.hpp"

namespace roundel::detail {

/// The settings of docs/settings.md. Ranks need not agree on any of them.
struct Config {
  std::size_t fusion_threshold = 128 * kMiB;
  /// Unset: this rank's share of the host's memory.
  std::optional<std::size_t> arena_size{};
  bool shared_memory = true;
  LogLevel log_level = LogLevel::Warning;

  /// Throws an error that names the variable when a value does not parse.
  static Config from_environment();
};

}  // namespace roundel::detail
