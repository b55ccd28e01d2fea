#pragma once

#include <vector>

#include "engine/operations/operation.hpp"
#include "status/time_report.hpp"
#include "util/spin_lock.hpp"

namespace roundel::detail {

/// Splits a rank's time into computing, communicating and waiting. Any thread may call it.
///
/// The rank computes unless a thread is blocked on an operation. That thread waits until the last
/// rank has submitted the operation, and communicates from then on.
class TimeAccount {
 public:
  TimeAccount(int rank, int size, Time start)
      : rank_(rank), start_(start), counted_until_(start), waited_(size) {}

  /// A helper thread may be blocked while the program goes on. A submission shows that it did.
  void note_submission(Time now);
  /// Counts one wait, which may have timed out.
  void note_wait(Operation& operation, bool has_ended, Time begin, Time end);
  [[nodiscard]] TimeReport report(Time now) const;

 private:
  int rank_;
  Time start_;

  mutable SpinLock mutex_;
  /// The waits of different threads overlap, so only time after this is added.
  Time counted_until_;
  Time blocked_{};
  Time communicating_{};
  std::vector<Time> waited_;
};

}  // namespace roundel::detail
