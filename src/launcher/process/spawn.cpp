#include "launcher/process/spawn.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include <boost/algorithm/string/replace.hpp>
#include <boost/algorithm/string/split.hpp>

namespace roundel::launcher {
namespace {

bool is_executable(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

sigset_t set_of(const std::vector<int>& numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) sigaddset(&set, number);
  return set;
}

/// Replaces this process with the command. Returns only if that fails.
void exec_child(Words& command, const SpawnOptions& spawn_options) {
  const sigset_t blocked = set_of(spawn_options.blocked);
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
  std::signal(SIGPIPE, SIG_DFL);
  if (spawn_options.leads_group) setpgid(0, 0);
  dup2(spawn_options.input, STDIN_FILENO);
  dup2(spawn_options.output, STDOUT_FILENO);
  dup2(spawn_options.errors, STDERR_FILENO);
  if (spawn_options.extra >= 0) fcntl(spawn_options.extra, F_SETFD, 0);
  std::vector<char*> argv(command.size() + 1);
  std::transform(command.begin(), command.end(), argv.begin(),
                 [](std::string& word) { return word.data(); });
  execvp(argv.front(), argv.data());
}

}  // namespace

Signals::Signals(const std::vector<int>& numbers) {
  const sigset_t set = set_of(numbers);
  sigprocmask(SIG_BLOCK, &set, nullptr);
  descriptor_ = Descriptor(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!descriptor_.is_open()) fail_with_errno("cannot watch for signals");
}

std::optional<Signals::Received>
Signals::next() {  // NOLINT(readability-make-member-function-const)
  signalfd_siginfo signal{};
  if (read(descriptor(), &signal, sizeof signal) != sizeof signal) return std::nullopt;
  return Received{static_cast<int>(signal.ssi_signo), signal.ssi_code == SI_KERNEL, signal.ssi_int};
}

std::vector<int> signals_for_ranks() {
  return {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM};
}

pid_t spawn(Words command, const SpawnOptions& spawn_options) {
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the status would be lost.
  Pipe exec_error;
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) fail_with_errno("cannot fork");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() == parent) exec_child(command, spawn_options);
    const char error = static_cast<char>(errno);
    write_all(exec_error.writer.number(), {&error, 1});
    _exit(kCannotRun);
  }
  exec_error.writer.close();
  unsigned char error = 0;
  if (read(exec_error.reader.number(), &error, 1) != 1) return child;
  waitpid(child, nullptr, 0);
  errno = error;
  fail_with_errno(fmt::format("cannot run '{}'", command.front()));
}

int as_shell_status(int status) {
  return WIFSIGNALED(status) ? kSignalled + WTERMSIG(status) : WEXITSTATUS(status);
}

std::optional<int> status_of(pid_t child) {
  int status = 0;
  if (waitpid(child, &status, WNOHANG) != child) return std::nullopt;
  return as_shell_status(status);
}

std::optional<std::string> output_of(const Words& command) {
  const Descriptor nothing = Descriptor::open("/dev/null", O_RDWR);
  const Descriptor output = Descriptor::in_memory("");
  int status = 0;
  waitpid(spawn(command, {nothing.number(), output.number(), nothing.number()}), &status, 0);
  return status == 0 ? std::optional(read_file(output.path())) : std::nullopt;
}

bool is_runnable(const std::string& program) {
  if (program.find('/') != std::string::npos) return is_executable(program);
  const char* path = std::getenv("PATH");
  Words folders;
  boost::split(folders, std::string(path == nullptr ? "/bin:/usr/bin" : path),
               [](char letter) { return letter == ':'; });
  return std::any_of(folders.begin(), folders.end(), [&](const std::filesystem::path& folder) {
    return is_executable(folder / program);
  });
}

std::filesystem::path own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::filesystem::path shim_program() { return own_program().replace_filename("roundel-shim"); }

std::string for_shell(const Words& words) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("_-+=/.,:@").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  std::string line;
  for (const std::string& word : words) {
    if (!line.empty()) line += ' ';
    const bool plain = !word.empty() && std::all_of(word.begin(), word.end(), is_plain);
    line += plain ? word : fmt::format("'{}'", boost::replace_all_copy(word, "'", R"('\'')"));
  }
  return line;
}

void publish(std::string_view name, const std::string& value) {
  for (const std::string_view prefix : {"ROUNDEL_", "HOROVOD_"}) {
    setenv(fmt::format("{}{}", prefix, name).c_str(), value.c_str(), 1);
  }
}

}  // namespace roundel::launcher
