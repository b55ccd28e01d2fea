#include "launcher/job/job.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "launcher/job/caller.hpp"
#include "launcher/job/input.hpp"
#include "launcher/process/process_reaper.hpp"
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
        console_(terminal.console),
        observer_(observer),
        failure_tracker_(spec, detail::Config::from_environment().start_timeout) {
    console_.prepare_files(size_);
  }

  Outcome run(const Words& mpiexec) {
    const pid_t reaper = start_reaper(mpiexec);
    for (Time last_tick{}; output_.reader.is_open();) {
      clock_.await({endings_.descriptor(), passed_on_.descriptor(), output_.reader.number(),
                    input_.descriptor()});
      input_.relay();
      read_signals();
      read_output();
      if (clock_.now() - last_tick >= 10ms) {
        last_tick = clock_.now();
        failure_tracker_.tick(clock_.now());
        console_.show_unfinished(clock_.now());
        if (observer_ != nullptr && !root_cause_ && !failure_tracker_.has_failed()) {
          if (auto root_cause = observer_->tick()) end(std::move(*root_cause), SIGTERM);
        }
      }
      steer();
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
      input_.close_writer();
      output_.reader.close();
      liveness_pipe_.writer.close();
      const int output = output_.writer.number();
      const int status = run_and_reap({.command = mpiexec,
                                       .spawn_options = {input_.for_mpiexec(), output, output},
                                       .grace_period = kTimeToDisconnect},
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

  void signal_ranks(int number) {
    const auto byte = static_cast<char>(number);
    write_all(liveness_pipe_.writer.number(), {&byte, 1});
  }

  void read_signals() {
    while (const auto signal = passed_on_.next()) signal_ranks(signal->number);
    while (const auto signal = endings_.next()) {
      console_.stop_waiting();
      interrupted_ = true;
      if (root_cause_ && signal->number == SIGINT) kill_at_ = steady_time();
      if (root_cause_) continue;
      // A terminal has sent its signal to mpiexec as well.
      const int for_ranks = signal->number == SIGINT ? SIGINT : SIGTERM;
      end(failure_tracker_.has_failed() ? failure_tracker_.root_cause()
                                        : Terminal::ended_by(signal->number),
          signal->from_terminal ? 0 : for_ranks);
    }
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
    if (event.type == EventType::Stdout || event.type == EventType::Stderr) {
      const Stream stream = event.type == EventType::Stdout ? Stream::Stdout : Stream::Stderr;
      console_.write(event.rank, stream, event.text, clock_.now());
    } else if (event.type == EventType::TookInput) {
      input_.acknowledge(event.value);
    } else if (event.type == EventType::Result) {
      results_[event.rank] += event.text;
    }
  }

  void steer() {
    const Time now = steady_time();
    interrupted_ |= console_.is_abandoned();
    if (!root_cause_ && console_.is_abandoned()) end({kSignalled + SIGPIPE, {}}, SIGTERM);
    if (!root_cause_ && failure_tracker_.has_failed()) {
      if (!failed_at_) failed_at_ = now;
      // In an elastic job, the wait delays training.
      const Time for_reports =
          observer_ == nullptr ? kTimeForErrorReports : kTimeForErrorReports / 4;
      const Time silence_timeout = failure_tracker_.expects_status() ? kTimeForStatus : for_reports;
      if (now - *failed_at_ >= silence_timeout || !failure_tracker_.expects_error_reports())
        end(failure_tracker_.root_cause(), SIGTERM);
    }
    if (root_cause_) {
      if (now >= kill_at_ || failure_tracker_.all_have_ended()) liveness_pipe_.writer.close();
    } else if (!failure_tracker_.all_have_ended()) {
      last_running_ = clock_.now();
    } else if (clock_.now() - last_running_ > kTimeForMpiexec) {
      liveness_pipe_.writer.close();
    }
  }

  void end(RootCause root_cause, int signal) {
    root_cause_ = std::move(root_cause);
    // Hydra cannot pass a signal on before all its proxies have answered.
    kill_at_ = steady_time() + (failure_tracker_.all_have_started() ? options_.grace_period : 0s);
    if (signal != 0) signal_ranks(signal);
  }

  const Options& options_;
  int size_;
  Signals& endings_;
  Signals& passed_on_;
  Console& console_;
  Observer* observer_;
  Input input_;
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
  bool interrupted_ = false;
  std::map<int, std::string> results_;
};

}  // namespace

Terminal::Terminal(const OutputOptions& options)
    : endings(ending_signals()), console(options, endings.descriptor()) {
  std::signal(SIGPIPE, SIG_IGN);
}

RootCause Terminal::ended_by(int signal) {
  return {kSignalled + signal,
          {fmt::format("the job was ended by signal {} ({}) to roundelrun", signal,
                       strsignal(signal))}};
}

int Terminal::conclude(const Outcome& outcome) {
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
