#pragma once

#include "launcher/process/shim_command.hpp"
#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

/// The process group of a rank's command, and the signals that it gets.
///
/// A process that calls is_preempted() writes its id into a file of this shim's. It and its
/// ancestors then get SIGTERM before the others, so that its data loaders live until it has saved.
class RankGroup {
 public:
  /// Passes that file's path to the processes that this one starts.
  void offer_preemption_file();
  void start(pid_t leader) { id_ = leader; }
  /// Stops signalling the group, since its id may now be reused.
  void forget() { id_ = saver_ = 0; }

  void pass_on(int signal);
  void obey(ShimCommand command);
  /// Sends SIGTERM to the rest of the group once the process that called is_preempted() has exited.
  void poll();

  /// Whether the group has been told to end, and one of its processes is still running.
  [[nodiscard]] bool is_ending() const;

 private:
  void signal_all(int signal) const;
  void preempt();
  void end();

  pid_t id_ = 0;
  /// The process that called is_preempted(), while the others' SIGTERM is delayed. Otherwise 0.
  pid_t saver_ = 0;
  bool was_told_to_end_ = false;
  Descriptor preemption_file_;
};

}  // namespace roundel::launcher
