#include "transport/bootstrap/rendezvous_wait.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <thread>

#include <fmt/ranges.h>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kMostListed = 16;

std::string describe_absence(std::vector<int> absent, int size, Time waited) {
  const std::size_t count = absent.size();
  absent.resize(std::min(count, kMostListed));
  return fmt::format("{} {}{} of {} {} not come to init() in {}", count == 1 ? "rank" : "ranks",
                     fmt::join(absent, ", "),
                     count > kMostListed ? fmt::format(" and {} more", count - kMostListed) : "",
                     size, count == 1 ? "has" : "have", format_time(waited));
}

}  // namespace

// The host name is not enough: containers or machines may share a name without sharing memory.
std::string machine_id() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  struct stat memory{};
  stat("/dev/shm", &memory);
  return as_word(fmt::format("{}/{}/{}", name.data(), memory.st_dev,
                             read_file("/proc/sys/kernel/random/boot_id")));
}

std::string as_word(std::string text) {
  std::ranges::replace_if(text, [](unsigned char letter) { return letter <= ' '; }, '_');
  return "_" + text;
}

void Deadline::pause() const {
  using namespace std::chrono_literals;
  std::this_thread::sleep_for(std::clamp<Time>(waited() / 16, 5ms, 500ms));
}

void RendezvousTimer::check(const std::vector<int>& absent) {
  if (deadline_.has_passed()) {
    fail(ErrorCode::System,
         "{}. Check that it was started, and that it reaches rank 0. ROUNDEL_START_TIMEOUT sets "
         "that time{}",
         describe_absence(absent, size_, times_.timeout), hint_);
  }
  if (next_warning_ == Time::zero() || deadline_.waited() < next_warning_) return;
  static_cast<void>(std::fprintf(stderr, "roundel: warning: %s\n",
                                 describe_absence(absent, size_, next_warning_).c_str()));
  next_warning_ += times_.warning_period;
}

void fail_without_rank_0(int size, Time timeout, const std::string& problem) {
  fail(ErrorCode::System,
       "rank 0 of {} has not come to init() in {}: {}. Check that it was started, and that this "
       "host reaches it. ROUNDEL_START_TIMEOUT sets that time",
       size, format_time(timeout), problem);
}

std::string describe_second_process(int rank) {
  return fmt::format(
      "two processes were started as rank {}: give each its own RANK, and each job its own "
      "MASTER_PORT",
      rank);
}

}  // namespace roundel::detail
