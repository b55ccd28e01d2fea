#include "protocol/stall_inspector.hpp"

#include <algorithm>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"
#include "protocol/stall_report.hpp"

namespace roundel::detail {
namespace {

bool reaches(Time time, Time limit) { return limit > Time::zero() && time >= limit; }

}  // namespace

StallInspector::StallInspector(Negotiator& negotiator, int size, Config config, const Log& log)
    : negotiator_(negotiator), size_(size), config_(std::move(config)), log_(log) {}

void StallInspector::tick(Time now, Time blocked) {
  if (std::exchange(decided_count_, negotiator_.decided_count()) != decided_count_ ||
      !last_decided_) {
    last_decided_ = now;
  }
  if (!open_ && reaches(std::min(blocked, now - *last_decided_), config_.deadlock_timeout))
    send_query({});
  if (open_ && !asked_) asked_ = now;
  if (open_ && reaches(now - *asked_, config_.stall_warning)) {
    warn_of_silence(now - *std::exchange(asked_, now));
  }
}

// With the peer timeout off, nothing else would report a frozen rank.
void StallInspector::warn_of_silence(Time waited) const {
  std::vector<int> silent = members_of("", static_cast<int>(size_));
  for (const StallReply& reply : replies_) std::erase(silent, reply.rank);
  log_.warning(fmt::format("operations have stalled, and for {} no word has come from {}",
                           format_time(waited), describe_ranks(silent)));
}

void StallInspector::take(StallNotice stall_notice, Time now) {
  // Many ranks report the same stall, at slightly different times.
  const bool is_new = !last_warning_ || now - *last_warning_ > config_.stall_warning / 10 * 9;
  if (!is_new && !reaches(stall_notice.age, config_.stall_timeout)) return;
  last_warning_ = now;
  if (open_) {
    next_ = std::move(stall_notice);
  } else {
    send_query(std::move(stall_notice));
  }
}

void StallInspector::send_query(StallNotice stall_notice) {
  if (!negotiator_.append_decision(StallQuery{stall_notice.op_infos})) return;
  decided_at_query_ = negotiator_.decided_count();
  open_ = std::move(stall_notice);
}

void StallInspector::take(StallReply reply) {
  replies_.push_back(std::move(reply));
  if (replies_.size() < size_) return;
  std::sort(replies_.begin(), replies_.end(),
            [](const StallReply& left, const StallReply& right) { return left.rank < right.rank; });
  evaluate();
  replies_.clear();
  open_.reset();
  asked_.reset();
  if (auto next = std::exchange(next_, std::nullopt)) send_query(std::move(*next));
}

bool StallInspector::deadlocked() const {
  return negotiator_.decided_count() == decided_at_query_ &&
         std::all_of(replies_.begin(), replies_.end(), [&](const StallReply& reply) {
           return reaches(reply.blocked, config_.deadlock_timeout);
         });
}

void StallInspector::evaluate() {
  std::string cause;
  if (open_->op_infos.empty()) {
    if (!deadlocked()) return;
    cause = fmt::format(
        "all ranks have waited {} (ROUNDEL_DEADLOCK_TIMEOUT_SECONDS) for operations that cannot "
        "match:\n{}",
        format_time(config_.deadlock_timeout), describe_waits(replies_));
  } else {
    const std::string missing = describe_missing(open_->op_infos, replies_);
    if (missing.empty()) return;
    const std::string report =
        fmt::format("operations have stalled for {}. Missing ranks:\n{}\nMeanwhile:\n{}",
                    format_time(open_->age), missing, describe_waits(replies_));
    if (!reaches(open_->age, config_.stall_timeout)) return log_.warning(report);
    cause = "ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS has passed: " + report;
  }
  negotiator_.close({cause, ErrorCode::Stalled});
}

}  // namespace roundel::detail
