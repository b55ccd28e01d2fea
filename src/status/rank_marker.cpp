#include "status/rank_marker.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include <fmt/format.h>

#include "os/descriptor.hpp"
#include "os/environment.hpp"
#include "os/processes.hpp"

namespace roundel::detail {
namespace {

constexpr std::string_view kName = "roundel-rank ";

/// The announcement is in the file's name. The file is empty unless the rank is preemptible.
struct Marker {
  std::filesystem::path path;
  std::string announcement;
};

std::optional<Marker> marker_of(pid_t process) {
  const std::string start = fmt::format("/memfd:{}", kName);
  std::error_code error;
  for (std::filesystem::directory_iterator file(fmt::format("/proc/{}/fd", process), error), end;
       file != end; file.increment(error)) {
    const std::string name = read_symlink(file->path(), error);
    if (!name.starts_with(start)) continue;
    return Marker{file->path(), name.substr(start.size(), name.rfind(" (deleted)") - start.size())};
  }
  return std::nullopt;
}

/// What the signal handler reads. It is written only while the handler is not installed.
struct {
  std::array<char, PATH_MAX> marker;
  pid_t rank;
  pid_t launcher;
  struct sigaction previous;
} worker{};

std::atomic<bool> is_passing_on{false};

void handle_sigterm(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  // A sender outside the container has pid 0. That must not match `launcher`, where 0 means none.
  const std::array senders{worker.rank, worker.launcher, getpid(), getppid()};
  struct stat marker{};
  if ((info->si_pid != 0 && std::ranges::count(senders, info->si_pid) > 0) ||
      stat(worker.marker.data(), &marker) != 0 || marker.st_size == 0) {
    // The previous handler may be a library's that calls this one again, so guard against a loop.
    if (worker.previous.sa_handler == SIG_DFL || is_passing_on.exchange(true)) {
      static_cast<void>(std::signal(signal, SIG_DFL));
      static_cast<void>(raise(signal));
    } else {
      worker.previous.sa_sigaction(signal, info, context);
      is_passing_on = false;
    }
  }
  errno = saved_errno;
}

}  // namespace

void hold_rank_marker(const std::string& announcement) {
  static Descriptor marker;
  // Workers find the file by its descriptor number, so it stays open after shutdown().
  if (marker.is_open() && variable(kParentRankVariable) == announcement) return;
  marker = Descriptor(memfd_create(fmt::format("{}{}", kName, announcement).c_str(), MFD_CLOEXEC));
}

void find_parent_rank() {
  if (!variable(kParentRankVariable).empty()) return;
  const std::array names{"TORCHELASTIC_RUN_ID", "PMI_RANK", "PMIX_RANK", "RANK", "SLURM_PROCID"};
  const auto* const name =
      std::ranges::find_if(names, [](const char* each) { return !variable(each).empty(); });
  if (name == names.end()) return;
  for (const pid_t ancestor : ancestors_of(getpid())) {
    if (const std::optional<Marker> marker = marker_of(ancestor)) {
      setenv(kParentRankVariable, marker->announcement.c_str(), 1);
      return;
    }
    // An ancestor without this value is the launcher. Any rank above it belongs to another job.
    if (!was_started_with(ancestor, fmt::format("{}={}", *name, variable(*name)))) return;
  }
}

void mark_rank_as_preemptible() {
  std::error_code ignored;
  if (const std::optional<Marker> marker = marker_of(getpid()))
    resize_file(marker->path, 1, ignored);
}

void outlive_sigterm_with_parent_rank(pid_t launcher) {
  find_parent_rank();
  const auto rank =
      static_cast<pid_t>(std::strtol(variable(kParentRankVariable).c_str(), nullptr, 10));
  const std::optional<Marker> marker = marker_of(rank);
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  // PyTorch's handler uses SA_SIGINFO. Handlers that a program sets in Python do not.
  const bool is_fatal = action.sa_handler == SIG_DFL || (action.sa_flags & SA_SIGINFO) != 0;
  if (!marker || !is_fatal || action.sa_handler == SIG_IGN || action.sa_sigaction == handle_sigterm)
    return;
  worker = {.marker = {}, .rank = rank, .launcher = launcher, .previous = action};
  marker->path.native().copy(worker.marker.data(), worker.marker.size() - 1);
  action.sa_sigaction = handle_sigterm;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace roundel::detail
