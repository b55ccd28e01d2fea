#include "launcher/exec.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include <boost/algorithm/string/split.hpp>

#include "core/fail.hpp"

namespace roundel::launcher {
namespace {

bool is_executable(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

}  // namespace

bool is_runnable(const std::string& program) {
  if (program.find('/') != std::string::npos) return is_executable(program);
  const char* path = std::getenv("PATH");
  std::vector<std::string> folders;
  boost::split(folders, std::string(path == nullptr ? "/bin:/usr/bin" : path),
               [](char letter) { return letter == ':'; });
  return std::any_of(folders.begin(), folders.end(), [&](const std::filesystem::path& folder) {
    return is_executable(folder / program);
  });
}

void exec(std::vector<std::string> command) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  execvp(argv.front(), argv.data());
  detail::fail(ErrorCode::System, "cannot run '{}': {}", command.front(),
               std::generic_category().message(errno));
}

int run(std::vector<std::string> command) {
  constexpr int kSignalled = 128;
  sigset_t awaited;
  sigset_t saved;
  sigemptyset(&awaited);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
    sigaddset(&awaited, number);
  }
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, the status would be lost.
  sigprocmask(SIG_BLOCK, &awaited, &saved);
  const pid_t child = fork();
  if (child < 0) {
    detail::fail(ErrorCode::System, "cannot fork: {}", std::generic_category().message(errno));
  }
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigprocmask(SIG_SETMASK, &saved, nullptr);
    exec(std::move(command));
  }

  int status = 0;
  int interruption = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t signal{};
    if (sigwaitinfo(&awaited, &signal) < 0 || signal.si_signo == SIGCHLD) continue;
    if (signal.si_signo == SIGINT || signal.si_signo == SIGTERM) interruption = signal.si_signo;
    // A terminal has sent its signal to the child as well.
    if (signal.si_code != SI_KERNEL) kill(child, signal.si_signo);
  }
  if (interruption != 0) return kSignalled + interruption;
  return WIFSIGNALED(status) ? kSignalled + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace roundel::launcher
