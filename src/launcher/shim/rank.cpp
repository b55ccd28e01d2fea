#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>

#include "launcher/process/rendezvous.hpp"
#include "launcher/shim/rank_group.hpp"
#include "launcher/shim/roles.hpp"
#include "launcher/shim/variables.hpp"
#include "os/rank_descriptors.hpp"
#include "status/status_event.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::EventType;
using detail::StatusEvent;
using detail::steady_time;

/// After a clean exit, how long the rank's leftover processes, such as `tee`, get to finish their
/// output.
constexpr Time kTimeToDrain = 1s;

/// Gives a clearer error than "No such file or directory" if the file exists but cannot be run.
void explain_unrunnable_file(const std::string& program) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(program, ignored) || is_runnable(program)) return;
  detail::fail(
      ErrorCode::System, "cannot run '{}': {}", program,
      is_runnable(std::filesystem::absolute(program))
          ? "the file is not in PATH, so put './' or its interpreter, such as 'python', first"
          : "the file is not executable, so put its interpreter, such as 'python', first");
}

class Shim {
 public:
  explicit Shim(int rank) : rank_(rank) {}

  void start(JobSpec spec) {
    period_ = spec.heartbeat_period();
    await_rendezvous(spec);
    if (chdir(spec.directory.c_str()) != 0) {
      fail_with_errno(fmt::format("cannot enter the working directory '{}'", spec.directory));
    }
    setenv("PWD", spec.directory.c_str(), 1);
    set_rank_variables(spec, rank_);
    detail::allow_descriptors_for_rank(spec.size());
    unsetenv(JobSpec::kVariable);
    group_.offer_preemption_file();
    detail::offer_status_pipe(engine_.writer.number());
    Words command = spec.command;
    explain_unrunnable_file(command.front());
    if (!spec.payload.empty()) {
      exchange_ = Descriptor::in_memory(spec.payload);
      command.push_back(exchange_.path());
    }
    // Only rank 0 gets the job's input. Hydra gives the other ranks a pipe that never reaches end
    // of file.
    if (rank_ == 0) input_ = Descriptor(STDIN_FILENO);
    // Start the rank in its own process group, so that signals it sends to its group do not reach
    // this shim.
    child_ = spawn(command, {stdin_.reader.number(), stdout_.writer.number(),
                             stderr_.writer.number(), engine_.writer.number(), true});
    group_.start(child_);
    for (Pipe* shared : {&stdout_, &stderr_}) shared->writer.close();
    stdin_.reader.close();
    pass_input_on();
    send(EventType::Started);
  }

  /// Returns only after a clean exit. Hydra would kill the other ranks as soon as a failed rank's
  /// descriptors closed, and lose its error output. So the shim keeps them open until the job is
  /// ended.
  void watch() {
    while (!exited_cleanly_at_ || (steady_time() < *exited_cleanly_at_ + kTimeToDrain &&
                                   (stdout_.reader.is_open() || stderr_.reader.is_open()))) {
      await({signals_.descriptor(), commands_.descriptor(), deaths_.descriptor(),
             stdout_.reader.number(), stderr_.reader.number(), engine_.reader.number(),
             unsent_.empty() ? input_.number() : -1},
            status_ || group_.is_ending() ? 10ms : last_sent_ + period_ - steady_time(),
            unsent_.empty() ? -1 : stdin_.writer.number());
      pass_signals_on();
      pass_input_on();
      relay();
      look_at_child();
      if (steady_time() - last_sent_ >= period_) send(EventType::Alive);
    }
  }

  void send(EventType type, int value = 0, std::string_view text = {}) {
    do {
      const std::string_view piece = text.substr(0, StatusEvent::kMaxText);
      // If the write fails, the launcher is gone. The child is killed when this process exits.
      if (!write_all(STDERR_FILENO, StatusEvent{type, rank_, value, std::string(piece)}.encode()))
        _exit(1);
      text.remove_prefix(piece.size());
    } while (!text.empty());
    last_sent_ = steady_time();
  }

 private:
  /// Waits for MASTER_ADDR and MASTER_PORT. Only ranks on the launcher's host can lack them.
  void await_rendezvous(JobSpec& spec) {
    // The launcher took rank 0's host for a remote one, but mpiexec has started it here without
    // ssh. So no remote shim will choose the address, and this one must.
    if (rank_ == 0 && !spec.has_rendezvous()) {
      reserved_port_ = choose_rendezvous(spec, own_address_among(spec.interfaces));
      share_rendezvous(spec, encode_rendezvous(spec));
    }
    while (!learn_rendezvous(spec)) await({}, 5ms);
  }

  void pass_signals_on() {
    while (const auto command = commands_.next())
      group_.obey(static_cast<ShimCommand>(command->value));
    while (const auto signal = signals_.next()) group_.pass_on(signal->number);
    group_.poll();
  }

  void pass_input_on() {
    if (unsent_.empty()) unsent_ = input_.read_some();
    std::size_t taken = 0;
    while (!unsent_.empty() && await({}, 0s, stdin_.writer.number())) {
      const std::string piece = unsent_.substr(0, PIPE_BUF);
      if (!write_all(stdin_.writer.number(), piece)) stdin_.writer.close();
      unsent_.erase(0, piece.size());
      taken += piece.size();
    }
    if (taken > 0) send(EventType::TookInput, static_cast<int>(taken));
    if (unsent_.empty() && !input_.is_open()) stdin_.writer.close();
  }

  void relay() {
    for (const auto& [type, pipe] :
         {std::pair{EventType::Stdout, &stdout_}, {EventType::Stderr, &stderr_}}) {
      if (const std::string text = pipe->reader.read_some(); !text.empty()) send(type, 0, text);
    }
    events_.feed(engine_.reader.read_some());
    for (std::string stray; const auto event = events_.next(stray);) {
      if (event->type == EventType::InMpi) in_mpi_ = true;
      if (event->type == EventType::LeftMpi) in_mpi_ = false;
      send(event->type, event->value, event->text);
    }
  }

  void look_at_child() {
    deaths_.next();
    int status = 0;
    if (child_ > 0 && waitpid(child_, &status, WNOHANG | WUNTRACED | WCONTINUED) == child_) {
      if (WIFSTOPPED(status)) return send(EventType::Stopped, WSTOPSIG(status));
      if (WIFCONTINUED(status)) return send(EventType::Stopped, 0);
      child_ = 0;
      status_ = status;
    }
    // Delay the report while the group is ending: the signal kills a wrapper script at once, but
    // its program may still be saving.
    if (status_ && !group_.is_ending()) report(*std::exchange(status_, {}));
  }

  void report(int status) {
    group_.forget();
    relay();
    if (WIFSIGNALED(status)) return send(EventType::Killed, WTERMSIG(status));
    const bool clean = WEXITSTATUS(status) == 0 && !in_mpi_;
    if (clean && exchange_.is_open()) send(EventType::Result, 0, read_file(exchange_.path()));
    send(EventType::Exited, WEXITSTATUS(status));
    if (clean) exited_cleanly_at_ = steady_time();
  }

  int rank_;
  Signals signals_{signals_for_ranks()};
  Signals commands_{{command_signal()}};
  Signals deaths_{{SIGCHLD}};
  Descriptor input_;
  std::string unsent_;
  Pipe stdin_;
  Pipe stdout_;
  Pipe stderr_;
  Pipe engine_;
  detail::StatusEventReader events_;
  /// For roundel.run(): a file that holds the function, which the rank overwrites with the result.
  Descriptor exchange_;
  pid_t child_ = 0;
  RankGroup group_;
  Descriptor reserved_port_;
  /// The child's exit status, kept until it has been reported.
  std::optional<int> status_;
  bool in_mpi_ = false;
  Time period_ = 1s;
  Time last_sent_{};
  std::optional<Time> exited_cleanly_at_;
};

}  // namespace

int run_rank_shim() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // O_DIRECT makes the pipe keep each write separate, so MPI's proxy cannot split a status event.
  // This needs standard error, since Open MPI makes standard output a terminal.
  fcntl(STDERR_FILENO, F_SETFL, fcntl(STDERR_FILENO, F_GETFL) | O_DIRECT);
  JobSpec spec = JobSpec::inherited();
  Shim shim(launched_rank());
  try {
    shim.start(std::move(spec));
  } catch (const Error& error) {
    shim.send(EventType::HostFailed, kCannotRun, fmt::format("could not start: {}", error.what()));
  }
  shim.watch();
  return 0;
}

}  // namespace roundel::launcher
