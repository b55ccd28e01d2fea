#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "core/supervisor.hpp"
#include "launcher/shim/roles.hpp"
#include "launcher/shim/variables.hpp"
#include "roundel/error.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::News;
using detail::Notice;
using detail::steady_time;

/// After a clean exit, for what the rank has left behind to finish its output, as `tee` must.
constexpr Time kTimeToDrain = 1s;

class Shim {
 public:
  explicit Shim(int rank) : rank_(rank) {}

  void start(const Plan& plan) {
    period_ = plan.heartbeat_period();
    if (chdir(plan.directory.c_str()) != 0) {
      fail_with_errno(fmt::format("cannot enter the working directory '{}'", plan.directory));
    }
    set_rank_variables(plan, rank_);
    unsetenv(Plan::kVariable);
    struct stat pipe{};
    fstat(engine_.writer.number(), &pipe);
    const std::string address = fmt::format("{}:{}", engine_.writer.number(), pipe.st_ino);
    setenv(detail::kSupervisorVariable, address.c_str(), 1);
    Words command = plan.command;
    if (!plan.payload.empty()) {
      exchange_ = Descriptor::in_memory(plan.payload);
      command.push_back(exchange_.path());
    }
    // Only rank 0 gets the job's input. Hydra gives the others a pipe that never ends.
    const Descriptor nothing = Descriptor::open("/dev/null", O_RDONLY);
    child_ = spawn(command, {rank_ == 0 ? STDIN_FILENO : nothing.number(), stdout_.writer.number(),
                             stderr_.writer.number(), engine_.writer.number()});
    for (Pipe* shared : {&stdout_, &stderr_, &engine_}) shared->writer.close();
    send(News::Started);
  }

  /// Returns only after a clean exit. Hydra would kill the other ranks as soon as a failed one's
  /// descriptors closed, and lose its last words; so the shim holds them until the job is ended.
  void watch() {
    while (!exited_cleanly_at_ || (steady_time() < *exited_cleanly_at_ + kTimeToDrain &&
                                   (stdout_.reader.is_open() || stderr_.reader.is_open()))) {
      await({signals_.descriptor(), deaths_.descriptor(), stdout_.reader.number(),
             stderr_.reader.number(), engine_.reader.number()},
            last_sent_ + period_ - steady_time());
      pass_signals_on();
      relay();
      look_at_child();
      if (steady_time() - last_sent_ >= period_) send(News::Alive);
    }
  }

  void send(News news, int value = 0, std::string_view text = {}) {
    do {
      const std::string_view piece = text.substr(0, Notice::kMaxText);
      // Nobody listens any more, and the child dies with this process.
      if (!write_all(STDERR_FILENO, Notice{news, rank_, value, std::string(piece)}.encode()))
        _exit(1);
      text.remove_prefix(piece.size());
    } while (!text.empty());
    last_sent_ = steady_time();
  }

 private:
  /// mpiexec signals this process's group, which a program such as `timeout` leaves.
  void pass_signals_on() {
    while (const auto signal = signals_.next()) {
      if (child_ > 0 && getpgid(child_) != getpgrp()) kill(child_, signal->number);
    }
  }

  void relay() {
    for (const auto& [news, pipe] : {std::pair{News::Stdout, &stdout_}, {News::Stderr, &stderr_}}) {
      if (const std::string text = pipe->reader.read_some(); !text.empty()) send(news, 0, text);
    }
    notices_.feed(engine_.reader.read_some());
    for (std::string stray; const auto notice = notices_.next(stray);) {
      if (notice->news == News::InMpi) in_mpi_ = true;
      if (notice->news == News::LeftMpi) in_mpi_ = false;
      send(notice->news, notice->value, notice->text);
    }
  }

  void look_at_child() {
    deaths_.next();
    int status = 0;
    if (child_ <= 0 || waitpid(child_, &status, WNOHANG | WUNTRACED | WCONTINUED) != child_) return;
    if (WIFSTOPPED(status)) return send(News::Stopped, WSTOPSIG(status));
    if (WIFCONTINUED(status)) return send(News::Stopped, 0);
    child_ = 0;
    relay();
    if (WIFSIGNALED(status)) return send(News::Killed, WTERMSIG(status));
    const bool clean = WEXITSTATUS(status) == 0 && !in_mpi_;
    if (clean && exchange_.is_open()) send(News::Result, 0, read_file(exchange_.path()));
    send(News::Exited, WEXITSTATUS(status));
    if (clean) exited_cleanly_at_ = steady_time();
  }

  int rank_;
  Signals signals_{signals_for_ranks()};
  Signals deaths_{{SIGCHLD}};
  Pipe stdout_;
  Pipe stderr_;
  Pipe engine_;
  detail::NoticeReader notices_;
  /// For roundel.run(): the rank replaces the function in it by the result.
  Descriptor exchange_;
  pid_t child_ = 0;
  bool in_mpi_ = false;
  Time period_ = 1s;
  Time last_sent_{};
  std::optional<Time> exited_cleanly_at_;
};

}  // namespace

int supervise_rank() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // The pipe then keeps each write apart, so the proxy cannot cut a notice in two. Standard output
  // would not do, since Open MPI makes it a terminal.
  fcntl(STDERR_FILENO, F_SETFL, fcntl(STDERR_FILENO, F_GETFL) | O_DIRECT);
  const Plan plan = Plan::inherited();
  Shim shim(launched_rank());
  try {
    shim.start(plan);
  } catch (const Error& error) {
    shim.send(News::Broken, kCannotRun, fmt::format("could not start: {}", error.what()));
  }
  shim.watch();
  return 0;
}

}  // namespace roundel::launcher
