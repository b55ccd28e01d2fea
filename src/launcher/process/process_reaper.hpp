#pragma once

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

/// A byte on a liveness pipe that only shows that its sender is there. Any other is a signal's number.
constexpr char kHeartbeat = 0;

struct ReaperOptions {
  Words command;
  SpawnOptions spawn_options;
  /// How long the liveness pipe may be silent; zero for ever.
  Time silence_timeout{};
  /// How long what is left may take to end by itself.
  Time grace_period{};
};

/// Runs the command until it ends or the liveness pipe does, and gives its status. Every process that
/// descends from this one has ended by then, in whatever session or group it was.
int run_and_reap(const ReaperOptions& options, Descriptor liveness_pipe);

}  // namespace roundel::launcher
