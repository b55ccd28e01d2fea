#include "engine/monitor/time_account.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

namespace roundel::detail {

void TimeAccount::note_submission(Time now) {
  const std::lock_guard lock(mutex_);
  counted_until_ = std::max(counted_until_, now);
}

void TimeAccount::note_wait(Operation& operation, bool has_ended, Time begin, Time end) {
  const std::lock_guard lock(mutex_);
  const Time added = std::max(end - std::max(begin, counted_until_), Time::zero());
  counted_until_ = std::max(counted_until_, end);
  blocked_ += added;
  operation.blocked += added;
  // Time in a failed operation counts as waiting, and no rank is blamed for it.
  if (!has_ended || operation.error) return;
  const Time blocked = std::exchange(operation.blocked, {});
  const auto [arrived, last_rank] = operation.last;
  const Time communicating =
      last_rank == rank_ ? blocked : std::clamp(end - arrived, Time::zero(), blocked);
  communicating_ += communicating;
  waited_[last_rank] += blocked - communicating;
}

std::optional<TimeReport> TimeAccount::take_report(Time now, Time least) {
  const std::lock_guard lock(mutex_);
  if (now - reported_until_ < least) return std::nullopt;
  const auto longest = std::ranges::max_element(waited_);
  const TimeReport report{
      .computing = to_seconds(now - reported_until_ - blocked_),
      .communicating = to_seconds(communicating_),
      .waiting = to_seconds(blocked_ - communicating_),
      .awaited_rank = *longest > Time::zero() ? static_cast<int>(longest - waited_.begin()) : -1,
      .awaited_for = to_seconds(*longest)};
  reported_until_ = now;
  blocked_ = communicating_ = {};
  std::ranges::fill(waited_, Time::zero());
  return report;
}

}  // namespace roundel::detail
