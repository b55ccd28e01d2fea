#include "launcher/process/process_reaper.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/process/shim_command.hpp"
#include "os/processes.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

void kill_children() {
  for (const detail::ProcessInfo& process : detail::list_processes()) {
    if (process.parent == getpid()) kill(process.id, SIGKILL);
  }
}

/// Orphans become this process's children, so descendants are killed one generation at a time.
void end_descendants(Signals& deaths, Time grace_period) {
  // Give up on a process that cannot be killed, because it is stuck in a driver or belongs to
  // another user.
  constexpr Time kGiveUpAfter = 5s;
  for (const Time start = detail::steady_time();;) {
    pid_t reaped = 0;
    while ((reaped = waitpid(-1, nullptr, WNOHANG)) > 0) deaths.next();
    const Time waited = detail::steady_time() - start;
    if (reaped < 0 || waited > kGiveUpAfter) return;
    if (waited >= grace_period) kill_children();
    await({deaths.descriptor()}, 20ms);
    deaths.next();
  }
}

/// Waits for the child, and reaps orphans meanwhile.
std::optional<int> await_end(pid_t child, Descriptor& liveness_pipe, Signals& deaths,
                             Time silence_timeout) {
  ActiveClock clock;
  for (Time last_heard{}; liveness_pipe.is_open();) {
    clock.await({liveness_pipe.number(), deaths.descriptor()});
    deaths.next();
    for (;;) {
      siginfo_t ended{};
      if (waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid == 0) break;
      const std::optional<int> status = status_of(ended.si_pid);
      if (ended.si_pid == child) return status;
    }
    for (const char byte : liveness_pipe.read_some()) {
      last_heard = clock.now();
      if (byte >= static_cast<char>(ShimCommand::PassUser1)) {
        send_to_shims(static_cast<ShimCommand>(byte));
      } else if (byte != kHeartbeat) {
        kill(child, byte);
      }
    }
    if (silence_timeout > 0ns && clock.now() - last_heard > silence_timeout) break;
  }
  return std::nullopt;
}

}  // namespace

int run_and_reap(const ReaperOptions& options, Descriptor liveness_pipe) {
  const Signals ignored(signals_for_ranks());
  Signals deaths({SIGCHLD});
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t child = spawn(options.command, options.spawn_options);
  const std::optional<int> status =
      await_end(child, liveness_pipe, deaths, options.silence_timeout);
  if (!status) kill(child, SIGKILL);
  end_descendants(deaths, options.grace_period);
  return status.value_or(kSignalled + SIGKILL);
}

}  // namespace roundel::launcher
