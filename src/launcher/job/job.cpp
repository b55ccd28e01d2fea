#include "launcher/job/job.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "launcher/job/caller.hpp"
#include "launcher/job/stdin_forwarder.hpp"
#include "launcher/process/process_reaper.hpp"
#include "launcher/process/shim_command.hpp"
#include "util/config.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::EventType;
using detail::steady_time;

/// After a failure, how long the other ranks get to report their own errors before they are ended.
constexpr Time kTimeForErrorReports = 400ms;
/// A framework can take this long from its engine's shutdown to the exit.
constexpr Time kTimeForStatus = 1s;
constexpr Time kTimeToDisconnect = 500ms;
/// How long mpiexec gets to exit after the last rank has succeeded.
constexpr Time kTimeForMpiexec = 5s;
/// The defaults of --grace-period: after SIGTERM to roundelrun, and for every other end.
constexpr Time kTimeToSave = 60s;
constexpr Time kTimeToEnd = 1s;
/// After Ctrl-Z, the longest wait for all ranks to have stopped.
constexpr Time kTimeToStop = 2s;

std::vector<int> ending_signals() {
  // If SIGHUP is already ignored, as under nohup, it stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) == SIG_IGN) return {SIGINT, SIGTERM, SIGQUIT};
  std::signal(SIGHUP, SIG_DFL);
  return {SIGINT, SIGTERM, SIGQUIT, SIGHUP};
}

class Job {
 public:
  Job(const Options& options, const JobSpec& spec, Terminal& terminal, Observer* observer)
      : options_(options),
        size_(spec.size()),
        endings_(terminal.endings),
        passed_on_(terminal.passed_on),
        job_control_(terminal.job_control),
        console_(terminal.console),
        summary_(terminal.summary),
        observer_(observer),
        failure_tracker_(spec, detail::Config::from_environment().start_timeout) {
    console_.prepare_files(size_);
  }

  Outcome run(const Words& mpiexec) {
    const pid_t reaper = start_reaper(mpiexec);
    for (Time last_tick{}; output_.reader.is_open();) {
      clock_.await({endings_.descriptor(), passed_on_.descriptor(), job_control_.descriptor(),
                    output_.reader.number(), stdin_forwarder_.descriptor()});
      stdin_forwarder_.relay();
      read_signals();
      read_output();
      if (clock_.now() - last_tick >= 10ms) {
        last_tick = clock_.now();
        failure_tracker_.tick(clock_.now());
        console_.show_unfinished(clock_.now());
        if (observer_ != nullptr && !root_cause_ && !failure_tracker_.has_failed()) {
          if (auto root_cause = observer_->tick()) end(std::move(*root_cause));
        }
      }
      steer();
      follow_job_control();
    }
    int status = 0;
    waitpid(reaper, &status, 0);
    read_signals();
    failure_tracker_.take_end_of_mpiexec(as_shell_status(status));
    if (!root_cause_ && failure_tracker_.has_failed()) root_cause_ = failure_tracker_.root_cause();
    console_.show_unfinished(Time::max());
    return {root_cause_, interrupted_, std::move(results_)};
  }

 private:
  /// The reaper is a separate process, so that it can clean up if roundelrun is killed.
  pid_t start_reaper(const Words& mpiexec) {
    std::signal(SIGCHLD, SIG_DFL);
    const pid_t launcher = getpid();
    const pid_t reaper = fork();
    if (reaper < 0) fail_with_errno("cannot fork");
    if (reaper == 0) {
      stdin_forwarder_.close_writer();
      output_.reader.close();
      liveness_pipe_.writer.close();
      const int output = output_.writer.number();
      SpawnOptions spawn_options{stdin_forwarder_.for_mpiexec(), output, output};
      // roundelrun forwards these signals itself, so block them in mpiexec. If they went to the
      // whole process group, mpiexec would deliver them again, die, or kill the ranks after its own
      // grace period.
      spawn_options.blocked = {SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, command_signal()};
      const int status = run_and_reap(
          {.command = mpiexec, .spawn_options = spawn_options, .grace_period = kTimeToDisconnect},
          std::move(liveness_pipe_.reader));
      if (getppid() != launcher) {
        write_all(STDERR_FILENO, "roundelrun: the job was ended because roundelrun was killed\n");
      }
      _exit(status);
    }
    output_.writer.close();
    liveness_pipe_.reader.close();
    return reaper;
  }

  void signal_mpiexec(int number) {
    const auto byte = static_cast<char>(number);
    write_all(liveness_pipe_.writer.number(), {&byte, 1});
  }

  void tell_shims(ShimCommand command) {
    const auto byte = static_cast<char>(command);
    write_all(liveness_pipe_.writer.number(), {&byte, 1});
  }

  void read_signals() {
    while (const auto signal = passed_on_.next())
      tell_shims(signal->number == SIGUSR1 ? ShimCommand::PassUser1 : ShimCommand::PassUser2);
    while (const auto signal = endings_.next()) {
      console_.stop_waiting();
      interrupted_ = true;
      if (!root_cause_) {
        end_by(*signal);
      } else if (signal->number == SIGINT) {
        kill_at_ = steady_time();
        grace_after_signal_ = 0s;
      }
    }
  }

  void follow_job_control() {
    while (const auto signal = job_control_.next()) wants_suspension_ = signal->number == SIGTSTP;
    if (root_cause_ || failure_tracker_.has_failed()) wants_suspension_ = false;
    // A shim that has not started would miss the command.
    if (wants_suspension_ && !suspending_since_ && failure_tracker_.all_have_started()) {
      tell_shims(ShimCommand::Suspend);
      suspending_since_ = clock_.now();
    }
    if (!suspending_since_) return;
    if (wants_suspension_) {
      // Keep reading output until all ranks have stopped, or a shim might block in a write.
      if (!failure_tracker_.none_runs() && clock_.now() - *suspending_since_ < kTimeToStop) return;
      suspend();
    }
    wants_suspension_ = false;
    suspending_since_.reset();
    tell_shims(ShimCommand::Resume);
  }

  /// Returns after SIGCONT. The reaper and the shims stay awake, so the connections stay open, and
  /// the job still ends if this process is killed.
  void suspend() {
    if (observer_ != nullptr) observer_->prepare_to_suspend();
    signal_mpiexec(SIGSTOP);  // Otherwise it would read input that is meant for the shell.
    kill(getpid(), SIGSTOP);
    signal_mpiexec(SIGCONT);
  }

  void read_output() {
    events_.feed(output_.reader.read_some());
    for (;;) {
      std::string mpiexec_output;
      const std::optional<detail::StatusEvent> event = events_.next(mpiexec_output);
      // mpiexec's messages about a job that is being ended are misleading, so they are hidden.
      if (!mpiexec_output.empty() &&
          (options_.verbose || !(root_cause_ || failure_tracker_.has_failed()))) {
        console_.write(Console::kLauncher, Stream::Stderr, mpiexec_output, clock_.now());
      }
      if (!event) return;
      if (event->rank >= 0 && event->rank < size_) take(*event);
    }
  }

  void take(const detail::StatusEvent& event) {
    failure_tracker_.take(event, clock_.now());
    if (observer_ != nullptr) observer_->take(event);
    note_finished(event);
    if (event.type == EventType::Stdout || event.type == EventType::Stderr) {
      const Stream stream = event.type == EventType::Stdout ? Stream::Stdout : Stream::Stderr;
      console_.write(event.rank, stream, event.text, clock_.now());
    } else if (event.type == EventType::TookInput) {
      stdin_forwarder_.acknowledge(event.value);
    } else if (event.type == EventType::Result) {
      results_[event.rank] += event.text;
    } else if (event.type == EventType::TimeSpent && summary_) {
      summary_->add(event.rank, detail::TimeReport::decode(event.text));
    }
  }

  /// A rank that exits with status 0 waits in MPI for the others. If one of them has failed, it
  /// waits forever.
  void note_finished(const detail::StatusEvent& event) {
    if (event.type == EventType::Exited || event.type == EventType::Killed ||
        (event.type == EventType::Exiting && event.value == 0)) {
      finished_.insert(event.rank);
    } else if (event.type == EventType::LeftMpi) {
      finished_.erase(event.rank);  // Its wrapper script may have more to do.
    }
  }

  void steer() {
    const Time now = steady_time();
    interrupted_ |= console_.is_abandoned();
    if (!root_cause_ && console_.is_abandoned()) end({kSignalled + SIGPIPE, {}});
    if (!root_cause_ && failure_tracker_.has_failed()) {
      if (!failed_at_) failed_at_ = now;
      // Keep this short in an elastic job, where it delays the restart.
      const Time for_reports =
          observer_ == nullptr ? kTimeForErrorReports : kTimeForErrorReports / 4;
      const Time silence_timeout = failure_tracker_.expects_status() ? kTimeForStatus : for_reports;
      if (now - *failed_at_ >= silence_timeout || !failure_tracker_.expects_error_reports())
        end(failure_tracker_.root_cause());
    }
    if (root_cause_) {
      watch_grace_period(*root_cause_, now);
    } else if (!failure_tracker_.all_have_ended()) {
      last_running_ = clock_.now();
    } else if (clock_.now() - last_running_ > kTimeForMpiexec) {
      liveness_pipe_.writer.close();
    }
  }

  void watch_grace_period(RootCause& root_cause, Time now) {
    // After a failure, end the ranks that wait in is_preempted(); the others may be saving. The
    // delay lets ranks that were about to learn of the preemption return from that call.
    if (is_preempted_ && failure_tracker_.has_failed()) {
      if (!failed_at_) failed_at_ = now;
      is_preempted_ = now - *failed_at_ < kTimeToEnd;
      if (!is_preempted_) tell_shims(ShimCommand::End);
    }
    const bool is_over = failure_tracker_.all_have_ended() ||
                         (grace_after_signal_ > 0s && failure_tracker_.has_failed() &&
                          std::ssize(finished_) == size_);
    if (now < kill_at_ && !is_over) return;
    if (const Time grace = std::exchange(grace_after_signal_, 0s); grace > 0s && !is_over) {
      root_cause.lines.insert(
          root_cause.lines.begin(),
          fmt::format("ranks that still ran {} after the signal were killed: if they need longer, "
                      "raise --grace-period",
                      detail::format_time(grace)));
    }
    liveness_pipe_.writer.close();
  }

  /// Returns the length of the grace period.
  Time start_grace_period(Time by_default) {
    // A shim that has not started would miss the signal.
    const Time grace =
        failure_tracker_.all_have_started() ? options_.grace_period.value_or(by_default) : 0s;
    kill_at_ = steady_time() + grace;
    return grace;
  }

  void end(RootCause root_cause) {
    root_cause_ = std::move(root_cause);
    start_grace_period(kTimeToEnd);
    tell_shims(ShimCommand::End);
  }

  void end_by(const Signals::Received& signal) {
    if (failure_tracker_.has_failed()) return end(failure_tracker_.root_cause());
    root_cause_ = Terminal::ended_by(signal.number);
    is_preempted_ = signal.number == SIGTERM;
    grace_after_signal_ = start_grace_period(is_preempted_ ? kTimeToSave : kTimeToEnd);
    if (signal.from_terminal) return;  // mpiexec has got it as well, and passes it on.
    if (signal.number == SIGINT) return signal_mpiexec(SIGINT);
    tell_shims(is_preempted_ ? ShimCommand::Preempt : ShimCommand::End);
  }

  const Options& options_;
  int size_;
  Signals& endings_;
  Signals& passed_on_;
  Signals& job_control_;
  Console& console_;
  std::optional<Summary>& summary_;
  Observer* observer_;
  StdinForwarder stdin_forwarder_;
  /// Both of mpiexec's streams.
  Pipe output_;
  /// Closing it makes the reaper kill everything.
  Pipe liveness_pipe_;
  ActiveClock clock_;
  detail::StatusEventReader events_;
  FailureTracker failure_tracker_;
  std::optional<Time> failed_at_;
  Time last_running_{};
  /// Set when the job is being ended.
  std::optional<RootCause> root_cause_;
  Time kill_at_{};
  /// The time that the ranks have been given after a signal to roundelrun, or zero.
  Time grace_after_signal_{};
  bool is_preempted_ = false;
  /// The ranks that have ended, or only wait for the others to exit.
  std::set<int> finished_;
  bool wants_suspension_ = false;
  /// Set while the ranks are being stopped.
  std::optional<Time> suspending_since_;
  bool interrupted_ = false;
  std::map<int, std::string> results_;
};

}  // namespace

Terminal::Terminal(const OutputOptions& options)
    : endings(ending_signals()), console(options, endings.descriptor()) {
  std::signal(SIGPIPE, SIG_IGN);
  if (options.summary) summary.emplace();
}

RootCause Terminal::ended_by(int signal) {
  return {kSignalled + signal,
          {fmt::format("the job was ended by signal {} ({}) to roundelrun", signal,
                       strsignal(signal))}};
}

int Terminal::conclude(const Outcome& outcome) {
  for (const std::string& line : summary ? summary->lines() : Words{}) console.say(line);
  if (!outcome.root_cause) {
    for (const auto& [rank, result] : outcome.results) {
      if (!write_for_caller(fmt::format("result.{}", rank), result))
        fail_with_errno("cannot store a rank's result");
    }
    return 0;
  }
  for (const std::string& line : outcome.root_cause->lines) {
    console.say(line);
    write_for_caller("root_cause", line + "\n");
  }
  return outcome.root_cause->status;
}

Outcome run_job(const Options& options, const JobSpec& spec, const Words& mpiexec,
                Terminal& terminal, Observer* observer) {
  return Job(options, spec, terminal, observer).run(mpiexec);
}

}  // namespace roundel::launcher
