#pragma once

#include <sys/types.h>

#include <csignal>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "os/descriptor.hpp"
#include "os/environment.hpp"

namespace roundel::launcher {

using detail::ActiveClock;
using detail::await;
using detail::Descriptor;
using detail::fail_with_errno;
using detail::is_readable;
using detail::Pipe;
using detail::read_file;
using detail::Time;
using detail::variable;
using detail::write_all;

using Words = std::vector<std::string>;

/// A shell gives this plus the signal as the status of a process that was killed.
constexpr int kSignalled = 128;
/// The status that a shell reports when it cannot run a command.
constexpr int kCannotRun = 127;

/// Blocks these signals for the rest of the process's life, and delivers them through a descriptor.
class Signals {
 public:
  struct Received {
    int number;
    /// A terminal sends its signals to all of the foreground's processes.
    bool from_terminal;
    /// What sigqueue() has sent with it.
    int value;
  };

  explicit Signals(const std::vector<int>& numbers);

  [[nodiscard]] int descriptor() const { return descriptor_.number(); }
  std::optional<Received> next();

 private:
  Descriptor descriptor_;
};

/// The signals that a terminal or mpiexec sends to a whole process group, but that only the ranks
/// should act on.
std::vector<int> signals_for_ranks();

struct SpawnOptions {
  // The child's standard streams.
  int input = 0;
  int output = 1;
  int errors = 2;
  /// One more descriptor, which keeps its number.
  int extra = -1;
  /// Whether the child starts a process group.
  bool leads_group = false;
  /// Signals that the child starts with blocked.
  std::vector<int> blocked{};
};

/// Starts a child, with no shell in between, that is killed when this process ends. Throws an Error
/// if the program cannot be run.
pid_t spawn(Words command, const SpawnOptions& spawn_options = {});

/// Converts a status from waitpid() to the one that a shell would report.
int as_shell_status(int status);

/// Returns the child's status as a shell would report it, or nothing while it runs.
std::optional<int> status_of(pid_t child);

/// Runs the command to its end. Returns its standard output, or nothing if it fails.
std::optional<std::string> output_of(const Words& command);

/// Whether the name, looked up in PATH if it has no slash, is an executable file.
bool is_runnable(const std::string& program);

std::filesystem::path own_program();
std::filesystem::path shim_program();

/// Quotes the words for a shell.
std::string for_shell(const Words& words);

/// Sets an environment variable for child processes, under both Roundel's prefix and Horovod's.
void publish(std::string_view name, const std::string& value);

}  // namespace roundel::launcher
