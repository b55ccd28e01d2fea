#include "launcher/shim/rank_group.hpp"

#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "os/processes.hpp"

namespace roundel::launcher {
namespace {

/// Signals the wrapper scripts too, or they would run their next command once the process exits.
void terminate_with_wrappers(pid_t process, pid_t group) {
  const std::vector<pid_t> ancestors = detail::ancestors_of(process);
  kill(process, SIGTERM);
  for (const pid_t wrapper : ancestors) {
    if (getpgid(wrapper) != group) break;
    kill(wrapper, SIGTERM);
  }
}

}  // namespace

void RankGroup::offer_preemption_file() {
  preemption_file_ = Descriptor::in_memory("");
  setenv("ROUNDEL_INTERNAL_PREEMPTION_FILE", preemption_file_.path().c_str(), 1);
}

void RankGroup::pass_on(int signal) {
  if (signal == SIGTERM) return preempt();
  was_told_to_end_ |= signal == SIGINT;
  signal_all(signal);
}

void RankGroup::obey(ShimCommand command) {
  switch (command) {
    case ShimCommand::PassUser1: return signal_all(SIGUSR1);
    case ShimCommand::PassUser2: return signal_all(SIGUSR2);
    // Use SIGSTOP: a rank that ignored SIGTSTP would run on, and think that the others had frozen.
    case ShimCommand::Suspend: return signal_all(SIGSTOP);
    case ShimCommand::Resume: return signal_all(SIGCONT);
    case ShimCommand::Preempt: return preempt();
    case ShimCommand::End: return end();
  }
}

void RankGroup::poll() {
  if (saver_ == 0 || getpgid(saver_) == id_) return;
  saver_ = 0;
  signal_all(SIGTERM);
}

bool RankGroup::is_ending() const { return was_told_to_end_ && id_ != 0 && kill(-id_, 0) == 0; }

void RankGroup::signal_all(int signal) const {
  if (id_ != 0) kill(-id_, signal);
}

void RankGroup::preempt() {
  if (id_ == 0) return;
  was_told_to_end_ = true;
  pid_t caller = 0;
  std::ifstream(preemption_file_.path()) >> caller;
  saver_ = caller > 0 && getpgid(caller) == id_ ? caller : 0;
  if (saver_ != 0) {
    terminate_with_wrappers(saver_, id_);
  } else {
    signal_all(SIGTERM);
  }
  signal_all(SIGCONT);  // A stopped rank would sit out the grace period.
}

void RankGroup::end() {
  if (id_ == 0) return;
  // The handler of is_preempted() then lets the signal kill the process.
  std::ofstream(preemption_file_.path(), std::ios::app) << " ended";
  if (!std::exchange(was_told_to_end_, true)) return signal_all(SIGTERM);
  // The other processes have already been signalled. A second signal might interrupt a handler that
  // is saving.
  if (saver_ != 0) kill(saver_, SIGTERM);
}

}  // namespace roundel::launcher
