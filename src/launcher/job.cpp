#include "launcher/job.hpp"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "core/fail.hpp"
#include "launcher/exec.hpp"

namespace roundel::launcher {
namespace {

using detail::fail;

// mpiexec would take a lone ":" for the start of another command, and lose an empty argument. Each
// word therefore travels behind this character.
constexpr char kWordGuard = '=';

std::string find_mpiexec() {
  if (const char* chosen = std::getenv("ROUNDEL_MPIEXEC"); chosen != nullptr && *chosen != '\0') {
    if (is_runnable(chosen)) return chosen;
    fail(ErrorCode::System, "ROUNDEL_MPIEXEC='{}' is not an executable file", chosen);
  }
  for (const char* candidate : {ROUNDEL_MPIEXEC, "mpiexec.mpich", "mpiexec"}) {
    if (is_runnable(candidate)) return candidate;
  }
  fail(ErrorCode::System,
       "cannot find mpiexec, at {} or in PATH: install MPICH, or set ROUNDEL_MPIEXEC",
       ROUNDEL_MPIEXEC);
}

/// Left alone, each rank's framework would start a thread for every core of the machine.
void share_cores(int ranks) {
  cpu_set_t allowed;
  if (ranks == 1 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  setenv("OMP_NUM_THREADS", std::to_string(std::max(1, CPU_COUNT(&allowed) / ranks)).c_str(), 0);
}

/// The Python package has a folder beside this program's, in which `horovod` is an alias for it.
void put_alias_on_python_path() {
  const auto folder =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "_aliases";
  if (!std::filesystem::is_directory(folder)) {
    detail::refuse("--as-horovod needs the roundelrun that comes with the Python package");
  }
  std::string path = folder;
  if (const char* rest = std::getenv("PYTHONPATH"); rest != nullptr && *rest != '\0') {
    path.append(":").append(rest);
  }
  setenv("PYTHONPATH", path.c_str(), 1);
}

/// Copies one of Hydra's variables to the names that scripts look for.
void publish(const char* hydra_name, std::string_view name) {
  const char* const found = std::getenv(hydra_name);
  if (found == nullptr) return;
  const std::string value = found;  // setenv may move it.
  for (const std::string_view prefix : {"ROUNDEL_", "HOROVOD_"}) {
    setenv(fmt::format("{}{}", prefix, name).c_str(), value.c_str(), 1);
  }
}

}  // namespace

int run_job(const Options& options) {
  if (!is_runnable(options.command.front())) {
    fail(ErrorCode::System, "cannot run '{}': no such command, or it is not executable",
         options.command.front());
  }
  share_cores(options.ranks);
  if (options.as_horovod) put_alias_on_python_path();
  // The ranks write to pipes, so Python would hold their output back until they end.
  setenv("PYTHONUNBUFFERED", "1", 0);

  std::vector<std::string> command{find_mpiexec(), "-n", std::to_string(options.ranks),
                                   std::filesystem::read_symlink("/proc/self/exe"),
                                   std::string(kRankMode)};
  for (const std::string& word : options.command) command.push_back(kWordGuard + word);
  return run(std::move(command));
}

void start_rank(std::vector<std::string> arguments) {
  if (arguments.empty()) detail::refuse("the command to run is missing");
  for (std::string& word : arguments) word.erase(0, 1);
  publish("PMI_RANK", "RANK");
  publish("PMI_SIZE", "SIZE");
  publish("MPI_LOCALRANKID", "LOCAL_RANK");
  publish("MPI_LOCALNRANKS", "LOCAL_SIZE");
  exec(std::move(arguments));
}

}  // namespace roundel::launcher
