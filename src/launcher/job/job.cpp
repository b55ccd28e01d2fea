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
using detail::News;
using detail::steady_time;

/// After a failure, for the other ranks to report their own errors before they are ended.
constexpr Time kTimeForLastWords = 400ms;
/// A framework can take this long from its engine's shutdown to the exit.
constexpr Time kTimeForStatus = 1s;
constexpr Time kTimeToHangUp = 500ms;
/// After the last rank has ended well.
constexpr Time kTimeForMpiexec = 5s;

std::vector<int> ending_signals() {
  // As under nohup.
  if (std::signal(SIGHUP, SIG_IGN) == SIG_IGN) return {SIGINT, SIGTERM, SIGQUIT};
  std::signal(SIGHUP, SIG_DFL);
  return {SIGINT, SIGTERM, SIGQUIT, SIGHUP};
}

class Job {
 public:
  Job(const Options& options, const Plan& plan, Terminal& terminal, Observer* observer)
      : options_(options),
        size_(plan.size()),
        endings_(terminal.endings),
        passed_on_(terminal.passed_on),
        console_(terminal.console),
        observer_(observer),
        roll_(plan, detail::Config::from_environment().start_timeout) {
    console_.prepare_files(size_);
  }

  Outcome run(const Words& mpiexec) {
    const pid_t keeper = start_keeper(mpiexec);
    for (Time last_tick{}; output_.reader.is_open();) {
      clock_.await({endings_.descriptor(), passed_on_.descriptor(), output_.reader.number(),
                    input_.descriptor()});
      input_.relay();
      read_signals();
      read_output();
      if (clock_.now() - last_tick >= 10ms) {
        last_tick = clock_.now();
        roll_.tick(clock_.now());
        console_.show_unfinished(clock_.now());
        if (observer_ != nullptr && !verdict_ && !roll_.has_failed()) {
          if (auto verdict = observer_->tick()) end(std::move(*verdict), SIGTERM);
        }
      }
      steer();
    }
    int status = 0;
    waitpid(keeper, &status, 0);
    read_signals();
    roll_.take_end_of_mpiexec(as_shell_status(status));
    if (!verdict_ && roll_.has_failed()) verdict_ = roll_.verdict();
    console_.show_unfinished(Time::max());
    return {verdict_, interrupted_, std::move(results_)};
  }

 private:
  /// A process of its own, so that it can clean up when this one is killed.
  pid_t start_keeper(const Words& mpiexec) {
    std::signal(SIGCHLD, SIG_DFL);
    const pid_t launcher = getpid();
    const pid_t keeper = fork();
    if (keeper < 0) fail_with_errno("cannot fork");
    if (keeper == 0) {
      input_.close_writer();
      output_.reader.close();
      lifeline_.writer.close();
      const int output = output_.writer.number();
      const int status = keep({.command = mpiexec,
                               .inheritance = {input_.for_mpiexec(), output, output},
                               .respite = kTimeToHangUp},
                              std::move(lifeline_.reader));
      if (getppid() != launcher) {
        write_all(STDERR_FILENO, "roundelrun: the job was ended because roundelrun was killed\n");
      }
      _exit(status);
    }
    output_.writer.close();
    lifeline_.reader.close();
    return keeper;
  }

  void signal_ranks(int number) {
    const auto byte = static_cast<char>(number);
    write_all(lifeline_.writer.number(), {&byte, 1});
  }

  void read_signals() {
    while (const auto signal = passed_on_.next()) signal_ranks(signal->number);
    while (const auto signal = endings_.next()) {
      console_.stop_waiting();
      interrupted_ = true;
      if (verdict_ && signal->number == SIGINT) kill_at_ = steady_time();
      if (verdict_) continue;
      // A terminal has sent its signal to mpiexec as well.
      const int for_ranks = signal->number == SIGINT ? SIGINT : SIGTERM;
      end(roll_.has_failed() ? roll_.verdict() : Terminal::ended_by(signal->number),
          signal->from_terminal ? 0 : for_ranks);
    }
  }

  void read_output() {
    notices_.feed(output_.reader.read_some());
    for (;;) {
      std::string chatter;
      const std::optional<detail::Notice> notice = notices_.next(chatter);
      // What mpiexec says about a job that is being ended only misleads.
      if (!chatter.empty() && (options_.verbose || !(verdict_ || roll_.has_failed()))) {
        console_.write(Console::kLauncher, Stream::Stderr, chatter, clock_.now());
      }
      if (!notice) return;
      if (notice->rank >= 0 && notice->rank < size_) take(*notice);
    }
  }

  void take(const detail::Notice& notice) {
    roll_.take(notice, clock_.now());
    if (observer_ != nullptr) observer_->take(notice);
    if (notice.news == News::Stdout || notice.news == News::Stderr) {
      const Stream stream = notice.news == News::Stdout ? Stream::Stdout : Stream::Stderr;
      console_.write(notice.rank, stream, notice.text, clock_.now());
    } else if (notice.news == News::TookInput) {
      input_.acknowledge(notice.value);
    } else if (notice.news == News::Result) {
      results_[notice.rank] += notice.text;
    }
  }

  void steer() {
    const Time now = steady_time();
    interrupted_ |= console_.is_abandoned();
    if (!verdict_ && console_.is_abandoned()) end({kSignalled + SIGPIPE, {}}, SIGTERM);
    if (!verdict_ && roll_.has_failed()) {
      if (!failed_at_) failed_at_ = now;
      // In an elastic job, the wait delays training.
      const Time for_words = observer_ == nullptr ? kTimeForLastWords : kTimeForLastWords / 4;
      const Time patience = roll_.expects_status() ? kTimeForStatus : for_words;
      if (now - *failed_at_ >= patience || !roll_.expects_last_words())
        end(roll_.verdict(), SIGTERM);
    }
    if (verdict_) {
      if (now >= kill_at_ || roll_.all_have_ended()) lifeline_.writer.close();
    } else if (!roll_.all_have_ended()) {
      last_running_ = clock_.now();
    } else if (clock_.now() - last_running_ > kTimeForMpiexec) {
      lifeline_.writer.close();
    }
  }

  void end(Verdict verdict, int signal) {
    verdict_ = std::move(verdict);
    // Hydra cannot pass a signal on before all its proxies have answered.
    kill_at_ = steady_time() + (roll_.all_have_started() ? options_.grace_period : 0s);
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
  /// Closing it makes the keeper kill everything.
  Pipe lifeline_;
  ListeningClock clock_;
  detail::NoticeReader notices_;
  Roll roll_;
  std::optional<Time> failed_at_;
  Time last_running_{};
  /// Set when the job is being ended.
  std::optional<Verdict> verdict_;
  Time kill_at_{};
  bool interrupted_ = false;
  std::map<int, std::string> results_;
};

}  // namespace

Terminal::Terminal(const OutputOptions& options)
    : endings(ending_signals()), console(options, endings.descriptor()) {
  std::signal(SIGPIPE, SIG_IGN);
}

Verdict Terminal::ended_by(int signal) {
  return {kSignalled + signal,
          {fmt::format("the job was ended by signal {} ({}) to roundelrun", signal,
                       strsignal(signal))}};
}

int Terminal::conclude(const Outcome& outcome) {
  if (!outcome.verdict) {
    for (const auto& [rank, result] : outcome.results) {
      if (!hand_back(fmt::format("result.{}", rank), result))
        fail_with_errno("cannot store a rank's result");
    }
    return 0;
  }
  for (const std::string& line : outcome.verdict->lines) {
    console.say(line);
    hand_back("verdict", line + "\n");
  }
  return outcome.verdict->status;
}

Outcome run_job(const Options& options, const Plan& plan, const Words& mpiexec, Terminal& terminal,
                Observer* observer) {
  return Job(options, plan, terminal, observer).run(mpiexec);
}

}  // namespace roundel::launcher
