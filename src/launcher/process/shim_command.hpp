// Commands from roundelrun to the ranks' shims. They bypass mpiexec, which forwards only some
// signals. A command travels as a byte on the liveness pipes, and then as a queued signal within
// each host.
#pragma once

#include <csignal>

namespace roundel::launcher {

/// The values are above all signal numbers, since commands and signals share the liveness pipe.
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
