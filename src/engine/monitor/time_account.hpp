#pragma once

#include <optional>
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
      : rank_(rank), reported_until_(start), counted_until_(start), waited_(size) {}

  /// A submission shows that the program is computing, even if a helper thread is blocked.
  void note_submission(Time now);
  /// Counts one wait, which may have timed out.
  void note_wait(Operation& operation, bool has_ended, Time begin, Time end);
  /// Returns the time since the last report, unless that is shorter than `least`.
  std::optional<TimeReport> take_report(Time now, Time least);

 private:
  int rank_;

  SpinLock mutex_;
  /// The sums below cover the time since this moment.
  Time reported_until_;
  /// The waits of different threads overlap, so only time after this is added.
  Time counted_until_;
  Time blocked_{};
  Time communicating_{};
  std::vector<Time> waited_;
};

}  // namespace roundel::detail
