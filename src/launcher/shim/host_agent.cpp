// Keeps a host's folder in memory for as long as an elastic job lives. Its input is a liveness
// pipe, and it answers each byte there with a heartbeat.

#include <fcntl.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "launcher/process/process_reaper.hpp"
#include "launcher/shim/roles.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

/// Returns a closed descriptor unless the folder belongs to this user and nobody else can access
/// it.
Descriptor open_own(const fs::path& folder) {
  Descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat status{};
  const bool is_own = opened.is_open() && fstat(opened.number(), &status) == 0 &&
                      status.st_uid == geteuid() && (status.st_mode & (S_IRWXG | S_IRWXO)) == 0 &&
                      status.st_nlink > 0;
  return is_own ? std::move(opened) : Descriptor();
}

/// Ranks that are being killed may still add files.
void remove_folder(const fs::path& folder) {
  std::error_code error;
  for (int attempt = 0; attempt < 50; ++attempt) {
    fs::remove_all(folder, error);
    if (!error) return;
    await({}, 20ms);
  }
}

/// An earlier host agent of this job may have left the folder, or be about to remove it.
Descriptor claim(const fs::path& folder) {
  for (int attempt = 0; attempt < 3; ++attempt) {
    if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST)
      fail_with_errno(fmt::format("cannot make '{}'", folder.string()));
    Descriptor lock = open_own(folder);
    if (lock.is_open() && flock(lock.number(), LOCK_EX) == 0 && open_own(folder).is_open())
      return lock;
  }
  detail::fail(ErrorCode::System, "'{}' is not this user's own folder", folder.string());
}

/// Removes the folders whose agents were killed and whose ranks have exited.
void remove_abandoned_beside(const fs::path& own) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(own.parent_path(), ignored)) {
    if (!entry.path().string().starts_with(JobSpec::kMemoryPrefix)) continue;
    const Descriptor lock = open_own(entry.path());
    if (lock.is_open() && flock(lock.number(), LOCK_EX | LOCK_NB) == 0)
      fs::remove_all(entry.path(), ignored);
  }
}

void listen(const fs::path& folder, Time silence_timeout) {
  Descriptor liveness_pipe(STDIN_FILENO);
  ActiveClock clock;
  std::string world;
  bool is_suspended = false;
  for (Time last_heard{}, last_said{}; liveness_pipe.is_open();) {
    const std::string bytes = liveness_pipe.read_some();
    for (const char byte : bytes) {
      if (std::isdigit(static_cast<unsigned char>(byte)) != 0) world += byte;
      if (byte != '\n') continue;
      Descriptor::open(folder / ("leave-" + std::exchange(world, {})), O_WRONLY | O_CREAT);
    }
    if (!bytes.empty()) is_suspended = bytes.back() == kSuspended;
    if (!bytes.empty() || is_suspended) last_heard = clock.now();
    // Write regularly, since only a write reveals that a broken connection has been closed.
    if (!bytes.empty() || last_said == 0s || clock.now() - last_said > 1s) {
      if (!write_all(STDOUT_FILENO, {&kHeartbeat, 1})) return;
      last_said = clock.now() + 1ns;
    }
    if (silence_timeout > 0s && clock.now() - last_heard > silence_timeout) return;
    clock.await({liveness_pipe.number()});
  }
}

}  // namespace

int run_host_agent(const std::string& token, Time silence_timeout) {
  // The agent must survive if the launcher is killed, so that it can clean up.
  prctl(PR_SET_PDEATHSIG, 0);
  const Signals ignored(signals_for_ranks());
  if (token.find('/') != std::string::npos) detail::refuse("'{}' is not a token", token);
  const fs::path folder = JobSpec::kMemoryPrefix + token;
  const Descriptor lock = claim(folder);
  remove_abandoned_beside(folder);
  try {
    listen(folder, silence_timeout);
  } catch (const Error&) {
    remove_folder(folder);
    throw;
  }
  remove_folder(folder);
  return 0;
}

}  // namespace roundel::launcher
