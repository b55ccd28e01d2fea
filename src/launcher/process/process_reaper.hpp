#pragma once

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

/// A liveness pipe tells its reader that the writer is still alive. This byte means only that. A
/// reaper reads any other byte as a ShimCommand, or as a signal number to send to its command.
constexpr char kHeartbeat = 0;
/// Tells a host's agent that the job is suspended, and may be silent for any time.
constexpr char kSuspended = 'z';

struct ReaperOptions {
  Words command;
  SpawnOptions spawn_options;
  /// How long the liveness pipe may be silent; zero means no limit.
  Time silence_timeout{};
  /// How long the remaining processes get to exit before they are killed.
  Time grace_period{};
};

/// Runs the command until it ends or the liveness pipe closes, and returns its status. Every
/// descendant of this process has ended by then, whatever its session or process group.
int run_and_reap(const ReaperOptions& options, Descriptor liveness_pipe);

}  // namespace roundel::launcher
