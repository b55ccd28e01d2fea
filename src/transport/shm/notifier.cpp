#include "transport/shm/notifier.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace roundel::detail {

// std::atomic::wait has no timeout, and does not reach across processes.

void Doorbell::sleep(std::uint32_t ticket, std::chrono::nanoseconds timeout) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout);
  const timespec span{seconds.count(), (timeout - seconds).count()};
  syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &span, nullptr, 0);
}

void Doorbell::wake() { syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

}  // namespace roundel::detail
