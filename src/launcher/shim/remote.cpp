// The two ends of the ssh connection to a host. Its standard input carries the job spec's length,
// the job spec, and then heartbeats and commands; when they stop, the far end kills all that it has
// started.

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>

#include <boost/algorithm/string/trim.hpp>
#include <fmt/ranges.h>

#include "launcher/process/descriptor_limits.hpp"
#include "launcher/process/process_reaper.hpp"
#include "launcher/process/rendezvous.hpp"
#include "launcher/process/shim_command.hpp"
#include "launcher/process/ssh.hpp"
#include "launcher/shim/roles.hpp"
#include "status/status_event.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::steady_time;

/// How long the remote end gets to clean up, so that nothing is left when roundelrun returns.
constexpr Time kTimeToDisconnect = 400ms;
constexpr int kSshFailed = 255;
constexpr std::size_t kLengthDigits = 20;

/// The end of a connection on the launcher's host.
class SshSession {
 public:
  SshSession(JobSpec spec, bool has_rank_0) : spec_(std::move(spec)), has_rank_0_(has_rank_0) {}

  /// Returns an error message, or nothing on success.
  std::optional<std::string> run(const std::string& host) {
    prctl(PR_SET_PDEATHSIG, SIGHUP);
    const pid_t ssh = spawn(ssh_command(spec_.ssh_options, host, {own_program(), "host"}),
                            {input_.reader.number(), 1, errors_.writer.number()});
    input_.reader.close();
    errors_.writer.close();

    std::optional<Time> deadline;
    std::optional<int> status;
    while (!status) {
      if (deadline && steady_time() > *deadline) return std::nullopt;
      queue_input();
      const Time period = deadline || !has_queued_spec_ ? 5ms : spec_.heartbeat_period();
      send(await({endings_.descriptor(), deaths_.descriptor(), errors_.reader.number(),
                  has_queued_spec_ ? commands_.descriptor() : -1},
                 period, unsent_.empty() ? -1 : input_.writer.number()));
      if (endings_.next() && !deadline) {
        input_.writer.close();
        deadline = steady_time() + kTimeToDisconnect;
      }
      deaths_.next();
      status = status_of(ssh);
      read_errors();
    }
    if (*status == 0 || deadline) return std::nullopt;
    return describe_failure(*status);
  }

 private:
  void queue_input() {
    if (!has_queued_spec_) {
      if (!has_rank_0_ && !learn_rendezvous(spec_)) return;
      const std::string bytes = spec_.encode();
      unsent_ = fmt::format("{:0{}}{}", bytes.size(), kLengthDigits, bytes);
      has_queued_spec_ = true;
    }
    while (const auto command = commands_.next()) unsent_ += static_cast<char>(command->value);
  }

  void send(bool is_writable) {
    if (is_writable) {
      const std::string_view piece = std::string_view(unsent_).substr(sent_, PIPE_BUF);
      if (!write_all(input_.writer.number(), piece)) input_.writer.close();
      sent_ += piece.size();
      if (sent_ == unsent_.size()) unsent_.erase(0, std::exchange(sent_, 0));
    } else if (has_queued_spec_ && unsent_.empty() && await({}, 0s, input_.writer.number())) {
      write_all(input_.writer.number(), {&kHeartbeat, 1});
    }
  }

  void read_errors() {
    events_.feed(errors_.reader.read_some());
    std::string text;
    while (const auto event = events_.next(text)) {
      if (event->type == detail::EventType::Started) share_rendezvous(spec_, event->text);
    }
    if (text.empty()) return;
    write_all(STDERR_FILENO, text);
    said_ = last_line_of(said_.append(text));
    if (text.ends_with('\n')) said_ += '\n';
  }

  [[nodiscard]] std::string describe_failure(int status) const {
    const std::string said = boost::trim_copy(said_);
    if (status == kSshFailed) return fmt::format("could not be reached with ssh: {}", said);
    if (status == kCannotRun) {
      return fmt::format(
          "could not start: Roundel and MPI must be at the same paths on all hosts ({})", said);
    }
    return fmt::format("lost MPI's proxy, which ended with status {}: {}", status, said);
  }

  JobSpec spec_;
  bool has_rank_0_;
  /// When mpiexec is gone, this process closes the connection cleanly.
  Signals endings_{signals_for_ranks()};
  Signals commands_{{command_signal()}};
  Signals deaths_{{SIGCHLD}};
  Pipe input_;
  Pipe errors_;
  detail::StatusEventReader events_;
  bool has_queued_spec_ = false;
  /// The input that is still to be written, from `sent_` on.
  std::string unsent_;
  std::size_t sent_ = 0;
  std::string said_;
};

/// Skips the options before the host, and copies each `-o X` to `ssh_options`. Kubeflow's MPI
/// operator makes mpiexec add one, so that ssh waits for workers that are still starting.
Words::const_iterator find_host(const Words& arguments, Words& ssh_options) {
  for (auto word = arguments.begin(); word != arguments.end(); ++word) {
    if (!word->starts_with('-')) return word;
    if (*word != "-o" || word + 1 == arguments.end()) continue;
    ++word;
    ssh_options.insert(ssh_options.end(), {"-o", *word});
  }
  detail::refuse("the host is missing");
}

/// Returns -1 if the job has no such host.
int first_rank_on(const JobSpec& spec, const std::string& name) {
  // Open MPI may leave out the domain.
  for (const bool is_whole : {true, false}) {
    int rank = 0;
    for (const HostInfo& host : spec.hosts) {
      if (is_whole ? host.name == name : host.name.starts_with(name + ".")) return rank;
      rank += host.slots;
    }
  }
  return -1;
}

std::string read_input(std::size_t size) {
  std::string bytes(size, 0);
  for (std::size_t done = 0; done < size;) {
    const ssize_t count = read(STDIN_FILENO, bytes.data() + done, size - done);
    if (count <= 0) detail::fail(ErrorCode::System, "the launcher has hung up");
    done += count;
  }
  return bytes;
}

}  // namespace

int run_ssh_shim(const Words& arguments) {
  JobSpec spec = JobSpec::inherited();
  const auto host = find_host(arguments, spec.ssh_options);
  spec.proxy_command = fmt::to_string(fmt::join(host + 1, arguments.end(), " "));

  const int first_rank = first_rank_on(spec, *host);
  std::optional<std::string> problem;
  try {
    problem = SshSession(std::move(spec), first_rank == 0).run(*host);
  } catch (const Error& error) {
    problem = fmt::format("could not be reached: {}", error.what());
  }
  if (!problem) return 0;
  write_all(STDERR_FILENO,
            detail::StatusEvent{detail::EventType::HostFailed, first_rank, 1, *problem}.encode());
  return 1;
}

int run_host_shim() {
  JobSpec spec = JobSpec::decode(read_input(std::stoull(read_input(kLengthDigits))));
  allow_descriptors_for_mpiexec(spec.hosts);
  for (const std::string& entry : spec.environment) {
    const std::size_t equals = entry.find('=');
    setenv(entry.substr(0, equals).c_str(), entry.c_str() + equals + 1, 1);
  }
  // Only rank 0's host gets a job spec without MASTER_ADDR and MASTER_PORT, and chooses them.
  Descriptor reserved_port;
  if (!spec.has_rendezvous()) {
    reserved_port = choose_rendezvous(spec, own_address_after_ssh(spec));
    write_all(
        STDERR_FILENO,
        detail::StatusEvent{detail::EventType::Started, 0, 0, encode_rendezvous(spec)}.encode());
  }
  const Descriptor copy = Descriptor::in_memory(spec.encode());
  setenv(JobSpec::kVariable, copy.path().c_str(), 1);
  const Descriptor nothing = Descriptor::open("/dev/null", O_RDONLY);
  // Prefer bash: some systems' sh drops variables whose names are not valid shell names. With -p,
  // bash does not run the file that BASH_ENV names.
  Words command = is_runnable("/bin/bash") ? Words{"/bin/bash", "--norc", "-p"} : Words{"/bin/sh"};
  command.insert(command.end(), {"-c", spec.proxy_command});
  return run_and_reap({.command = command,
                       .spawn_options = {.input = nothing.number()},
                       .silence_timeout = spec.peer_timeout()},
                      Descriptor(STDIN_FILENO));
}

}  // namespace roundel::launcher
