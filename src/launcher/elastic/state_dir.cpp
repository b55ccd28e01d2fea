#include "launcher/elastic/state_dir.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::refuse;
namespace fs = std::filesystem;

constexpr const char* kNameFile = "roundel-job";

/// The reaper of a job that was killed holds the lock until that job's ranks are gone.
void lock(const Descriptor& file, const fs::path& folder) {
  for (int attempt = 0; flock(file.number(), LOCK_EX | LOCK_NB) != 0; ++attempt) {
    if (errno != EWOULDBLOCK) return;  // The file system has no locks.
    if (attempt == 40) refuse("--state-dir '{}' is in use by a job that runs", folder.string());
    await({}, 50ms);
  }
}

}  // namespace

Descriptor claim_state_dir(const Options& options) {
  const fs::path folder = options.elastic.state_dir;
  const fs::path path = folder / kNameFile;
  std::error_code error;
  if (fs::create_directories(folder, error)) chmod(folder.c_str(), S_IRWXU);
  if (error) refuse("cannot make --state-dir '{}': {}", folder.string(), error.message());
  if (!fs::exists(path, error) && !fs::is_empty(folder, error) && !error)
    refuse("--state-dir '{}' holds other files: give it a folder of its own", folder.string());
  Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
  struct stat status{};
  if (!file.is_open() || fstat(file.number(), &status) != 0) {
    refuse(
        "cannot open '{}' of --state-dir: {}", path.string(),
        fs::exists(path, error) ? "it is not this user's to write" : "the folder is not writable");
  }
  // Loading a commit unpickles it, which can run arbitrary code.
  if (status.st_uid != geteuid()) refuse("--state-dir '{}' is another user's", folder.string());
  lock(file, folder);

  const std::string& given = options.elastic.job_name;
  const std::string name = given.empty() ? for_shell(options.command) : given;
  const std::string owner = read_file(path);
  if (owner == name) return file;
  // If the other job has committed nothing, its folder can be reused.
  if (std::distance(fs::directory_iterator(folder), {}) > 1) {
    refuse(
        "--state-dir '{}' holds the state of another job. Give this one a folder of its own, or if "
        "it is the same job, go on with --job-name {}",
        folder.string(), for_shell({owner}));
  }
  if (ftruncate(file.number(), 0) != 0 || !write_all(file.number(), name) ||
      fsync(file.number()) != 0) {
    fail_with_errno(fmt::format("cannot write '{}'", path.string()));
  }
  return file;
}

}  // namespace roundel::launcher
