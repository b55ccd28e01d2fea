#include "util/process.hpp"

#include <pthread.h>

#include <atomic>

namespace roundel::detail {
namespace {

// Cheaper to read than getpid(), which would be a system call for each operation.
std::atomic<unsigned> fork_generation{0};

unsigned watch_forks() {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });
  return fork_generation;
}

}  // namespace

ForkDetector::ForkDetector() : generation_(watch_forks()) {}

bool ForkDetector::forked() const noexcept {
  return generation_ != fork_generation.load(std::memory_order_relaxed);
}

}  // namespace roundel::detail
