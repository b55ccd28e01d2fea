#include "transport/mpi/pmi_descriptor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "os/descriptor.hpp"
#include "os/environment.hpp"
#include "os/processes.hpp"
#include "os/socket.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

// The system call numbers of pidfd_open and pidfd_getfd, which glibc 2.28 does not define. They are
// the same on all supported architectures.
constexpr long kPidfdOpen = 434;
constexpr long kPidfdGetfd = 438;

/// The launcher closes its end when a program finalizes MPI.
bool is_used_up(int number) {
  pollfd state{number, POLLRDHUP, 0};
  return poll(&state, 1, 0) > 0;
}

bool is_socket(int number) {
  struct stat file{};
  return fstat(number, &file) == 0 && S_ISSOCK(file.st_mode);
}

bool is_inherited_socket(int number) {
  // An inherited socket lacks FD_CLOEXEC. One that the program has opened under the same number
  // normally has it.
  return is_socket(number) && fcntl(number, F_GETFD) == 0;
}

/// Copies the descriptor from the wrapper, the ancestor that the launcher started. Returns -1 if
/// that fails.
int take_from_wrapper(int number) {
  const std::string entry = fmt::format("PMI_FD={}", number);
  pid_t wrapper = 0;
  for (const pid_t ancestor : ancestors_of(getpid())) {
    if (!was_started_with(ancestor, entry)) break;
    wrapper = ancestor;
  }
  const Descriptor process(static_cast<int>(syscall(kPidfdOpen, wrapper, 0)));
  return static_cast<int>(syscall(kPidfdGetfd, process.number(), number, 0));
}

}  // namespace

bool has_pmi_descriptor() {
  const int number = number_in("PMI_FD").value_or(-1);
  return is_inherited_socket(number) && !is_used_up(number);
}

void claim_pmi_descriptor() {
  int number = number_in("PMI_FD").value_or(-1);
  if (!is_inherited_socket(number)) number = take_from_wrapper(number);
  if (number < 0) {
    fail(ErrorCode::System,
         "a wrapper has closed this rank's connection to mpiexec (PMI_FD): pass close_fds=False to "
         "subprocess, or start the job with roundelrun");
  }
  if (is_used_up(number)) {
    fail(ErrorCode::System,
         "another program has run as this rank already, and this launcher starts MPI only once: "
         "launch each program by itself, or start the job with roundelrun");
  }
  struct flock whole{};
  whole.l_type = F_WRLCK;
  if (fcntl(number, F_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES)) {
    fail(ErrorCode::System,
         "another process has called init() as rank {}: only one of those that a rank starts may",
         variable("PMI_RANK"));
  }
  // A child process that used this descriptor would hang the job.
  fcntl(number, F_SETFD, FD_CLOEXEC);
  setenv("PMI_FD", std::to_string(number).c_str(), 1);
}

void finalize_pmi(Time timeout) {
  const int number = number_in("PMI_FD").value_or(-1);
  if (!is_socket(number)) return;
  Connection launcher{Descriptor(number)};
  launcher.send("cmd=finalize\n");
  await({number}, timeout);
  launcher.next_line();
}

}  // namespace roundel::detail
