// The two ends of the ssh connection to a host. Its standard input carries the job spec's length,
// the job spec, and then heartbeats; when they stop, the far end kills all that it has started.

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

#include <boost/algorithm/string/trim.hpp>
#include <fmt/ranges.h>

#include "launcher/process/process_reaper.hpp"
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

/// Returns what went wrong, or nothing.
std::optional<std::string> run_ssh_session(const JobSpec& spec, const std::string& host) {
  // When mpiexec is gone, this process closes the connection cleanly.
  Signals endings(signals_for_ranks());
  Signals deaths({SIGCHLD});
  prctl(PR_SET_PDEATHSIG, SIGHUP);
  Pipe input;
  Pipe errors;
  const pid_t ssh = spawn(ssh_command(spec.ssh_options, host, {own_program(), "host"}),
                          {input.reader.number(), 1, errors.writer.number()});
  input.reader.close();
  errors.writer.close();

  std::string bytes = spec.encode();
  bytes.insert(0, fmt::format("{:0{}}", bytes.size(), kLengthDigits));
  std::string_view unsent = bytes;
  std::string said;
  std::optional<Time> deadline;
  std::optional<int> status;
  while (!status) {
    if (deadline && steady_time() > *deadline) return std::nullopt;
    const bool writable = await({endings.descriptor(), deaths.descriptor(), errors.reader.number()},
                                deadline ? 20ms : spec.heartbeat_period(),
                                unsent.empty() ? -1 : input.writer.number());
    if (writable) {
      const std::string_view piece = unsent.substr(0, PIPE_BUF);
      if (!write_all(input.writer.number(), piece)) input.writer.close();
      unsent.remove_prefix(piece.size());
    } else if (unsent.empty() && await({}, 0s, input.writer.number())) {
      write_all(input.writer.number(), {&kHeartbeat, 1});
    }
    if (endings.next() && !deadline) {
      input.writer.close();
      deadline = steady_time() + kTimeToDisconnect;
    }
    deaths.next();
    status = status_of(ssh);
    if (const std::string text = errors.reader.read_some(); !text.empty()) {
      write_all(STDERR_FILENO, text);
      said = last_line_of(said.append(text));
      if (text.ends_with('\n')) said += '\n';
    }
  }
  if (*status == 0 || deadline) return std::nullopt;
  boost::trim(said);
  if (*status == kSshFailed) return fmt::format("could not be reached with ssh: {}", said);
  if (*status == kCannotRun) {
    return fmt::format(
        "could not start: Roundel and MPI must be at the same paths on all hosts ({})", said);
  }
  return fmt::format("lost MPI's proxy, which ended with status {}: {}", *status, said);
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
  const auto host = std::find_if(arguments.begin(), arguments.end(),
                                 [](const std::string& word) { return !word.starts_with('-'); });
  if (host == arguments.end()) detail::refuse("the host is missing");
  spec.proxy_command = fmt::to_string(fmt::join(host + 1, arguments.end(), " "));

  std::optional<std::string> problem;
  try {
    problem = run_ssh_session(spec, *host);
  } catch (const Error& error) {
    problem = fmt::format("could not be reached: {}", error.what());
  }
  if (!problem) return 0;
  int first_rank = 0;
  for (const Host& other : spec.hosts) {
    if (other.name == *host) break;
    first_rank += other.slots;
  }
  write_all(STDERR_FILENO,
            detail::StatusEvent{detail::EventType::HostFailed, first_rank, 1, *problem}.encode());
  return 1;
}

int run_host_shim() {
  const std::string bytes = read_input(std::stoull(read_input(kLengthDigits)));
  const JobSpec spec = JobSpec::decode(bytes);
  for (const std::string& entry : spec.environment) {
    const std::size_t equals = entry.find('=');
    setenv(entry.substr(0, equals).c_str(), entry.c_str() + equals + 1, 1);
  }
  const Descriptor copy = Descriptor::in_memory(bytes);
  setenv(JobSpec::kVariable, copy.path().c_str(), 1);
  const Descriptor nothing = Descriptor::open("/dev/null", O_RDONLY);
  // Unlike some systems' sh, bash passes on variables whose names it could not use itself. With
  // -p it does not run the file that BASH_ENV names.
  Words command = is_runnable("/bin/bash") ? Words{"/bin/bash", "--norc", "-p"} : Words{"/bin/sh"};
  command.insert(command.end(), {"-c", spec.proxy_command});
  return run_and_reap({.command = command,
                       .spawn_options = {.input = nothing.number()},
                       .silence_timeout = spec.peer_timeout()},
                      Descriptor(STDIN_FILENO));
}

}  // namespace roundel::launcher
