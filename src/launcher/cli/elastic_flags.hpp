#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

struct ElasticOptions {
  /// The least number of ranks. Zero for a job that is not elastic.
  int fewest_ranks = 0;
  int most_ranks = 0;
  /// How many slots must be listed before the job starts.
  int first_ranks = 0;
  /// The host discovery command, or empty.
  Words discovery;
  int slots_per_host = 1;
  std::optional<int> reset_limit;
  /// How long it waits for enough hosts; zero for ever.
  Time timeout = std::chrono::minutes(10);
  Time min_cooldown = std::chrono::seconds(10);
  Time max_cooldown = std::chrono::minutes(10);
  /// An absolute path, or empty.
  std::string state_dir;
  std::string job_name;

  [[nodiscard]] bool is_on() const {
    return fewest_ranks > 0 || !discovery.empty() || !state_dir.empty();
  }
  /// Fills in the defaults that depend on -np. Throws an Error if the numbers contradict each
  /// other.
  void conclude(int ranks);
};

/// If `text` names a file, that file is the command. Otherwise the text is split into words,
/// without a shell.
Words discovery_command(const std::string& text);

}  // namespace roundel::launcher
