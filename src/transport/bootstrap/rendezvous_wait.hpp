// Helpers for the start-up rendezvous, in which the ranks wait for each other at Roundel's store or
// torchrun's.
#pragma once

#include <string>
#include <vector>

#include "os/socket.hpp"

namespace roundel::detail {

/// A value of zero disables the timeout or the warning.
struct RendezvousTimeouts {
  Time timeout;
  Time warning_period;

  /// How long a rank that is connected to rank 0 waits for it to report which ranks are missing.
  [[nodiscard]] Time time_to_answer() const {
    return timeout > Time::zero() ? timeout + std::chrono::seconds(2) : timeout;
  }
};

struct StoreConnection {
  /// Carries PMI requests to the store, and brings back replies and "lost RANK" lines.
  Connection connection;
  /// The number of ranks on this host.
  int local_size;
};

/// Identifies this machine in one word. Ranks with the same id can share memory.
std::string machine_id();

/// Makes the text one non-empty word: adds a leading underscore, and replaces spaces with
/// underscores.
std::string as_word(std::string text);

class Deadline {
 public:
  /// Zero means never.
  explicit Deadline(Time timeout = {}) : timeout_(timeout) {}

  [[nodiscard]] Time waited() const { return steady_time() - start_; }
  [[nodiscard]] bool has_passed() const { return timeout_ > Time::zero() && waited() > timeout_; }
  /// Sleeps between two attempts, and longer as the wait goes on.
  void pause() const;

 private:
  Time timeout_;
  Time start_ = steady_time();
};

/// Rank 0's wait for the other ranks.
class RendezvousTimer {
 public:
  /// `hint` is appended to the timeout's error message.
  RendezvousTimer(int size, RendezvousTimeouts times, std::string hint = {})
      : size_(size), times_(times), hint_(std::move(hint)) {}

  /// Warns once a period about the absent ranks, and throws an Error that names them at the
  /// timeout.
  void check(const std::vector<int>& absent);
  void pause() const { deadline_.pause(); }

 private:
  int size_;
  RendezvousTimeouts times_;
  std::string hint_;
  Deadline deadline_{times_.timeout};
  Time next_warning_ = times_.warning_period;
};

[[noreturn]] void fail_without_rank_0(int size, Time timeout, const std::string& problem);

std::string describe_second_process(int rank);

}  // namespace roundel::detail
