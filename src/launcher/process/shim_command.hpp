// How roundelrun tells the ranks' shims what to do. This goes around mpiexec, which passes on only
// some signals: a command is a byte on the liveness pipes, and a queued signal within a host.
#pragma once

#include <csignal>

namespace roundel::launcher {

/// The values lie above the signals' numbers, with which they share the liveness pipe.
enum class ShimCommand : char {
  PassUser1 = 'a',
  PassUser2,
  Suspend,
  Resume,
  /// SIGTERM, with time to save a checkpoint.
  Preempt,
  /// SIGTERM, for a job that cannot go on.
  End,
};

/// Carries a command as its value. Such signals arrive in order, and none is merged with another.
inline int command_signal() { return SIGRTMIN; }

/// Sends the command to the shims among this process's descendants, but not to those below another
/// shim, which belong to a job that a rank has started.
void send_to_shims(ShimCommand command);

}  // namespace roundel::launcher
