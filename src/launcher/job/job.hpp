#pragma once

#include <map>
#include <optional>

#include "launcher/cli/options.hpp"
#include "launcher/job/console.hpp"
#include "launcher/job/failure_tracker.hpp"
#include "launcher/job/summary.hpp"

namespace roundel::launcher {

struct Outcome {
  /// Empty if the job succeeded.
  std::optional<RootCause> root_cause{};
  /// Whether it was ended from outside.
  bool interrupted = false;
  /// The results of roundel.run(), by rank.
  std::map<int, std::string> results{};
};

/// The user's side of a job: the signals that they send, and the output that they see.
struct Terminal {
  explicit Terminal(const OutputOptions& options);

  /// The root cause to report when this signal ends the job.
  static RootCause ended_by(int signal);
  /// Prints the final messages, and returns the exit status.
  int conclude(const Outcome& outcome);

  Signals endings;
  Signals passed_on{{SIGUSR1, SIGUSR2}};
  Signals job_control{{SIGTSTP, SIGCONT}};
  Console console;
  std::optional<Summary> summary;
};

class Observer {
 public:
  virtual ~Observer() = default;
  /// Called some twenty times a second or more. It may give a reason to end the ranks.
  virtual std::optional<RootCause> tick() = 0;
  virtual void take(const detail::StatusEvent& event) = 0;
  /// Called just before this process stops itself, after Ctrl-Z.
  virtual void prepare_to_suspend() = 0;
};

/// Runs mpiexec, and watches the ranks until all their processes have ended.
Outcome run_job(const Options& options, const JobSpec& spec, const Words& mpiexec,
                Terminal& terminal, Observer* observer);

}  // namespace roundel::launcher
