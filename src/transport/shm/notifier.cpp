#include "transport/shm/notifier.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace roundel::detail {

// std::atomic::wait has no timeout, and does not reach across processes.

void Notifier::sleep(std::uint32_t epoch, std::chrono::nanoseconds timeout) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout);
  const timespec span{seconds.count(), (timeout - seconds).count()};
  syscall(SYS_futex, &word_, FUTEX_WAIT, epoch, &span, nullptr, 0);
}

void Notifier::wake() { syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

}  // namespace roundel::detail
