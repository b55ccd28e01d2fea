#include "protocol/stall_inspector.hpp"

#include <algorithm>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"
#include "protocol/stall_report.hpp"

namespace roundel::detail {
namespace {

bool reaches(Time time, Time limit) { return limit > Time::zero() && time >= limit; }

}  // namespace

Inquest::Inquest(Negotiator& negotiator, int size, Config config, const Log& log)
    : negotiator_(negotiator), size_(size), config_(std::move(config)), log_(log) {}

void Inquest::tick(Time now, Time blocked) {
  if (std::exchange(verdicts_, negotiator_.verdicts()) != verdicts_ || !last_verdict_) {
    last_verdict_ = now;
  }
  if (!open_ && reaches(std::min(blocked, now - *last_verdict_), config_.deadlock_timeout))
    inquire({});
  if (open_ && !asked_) asked_ = now;
  if (open_ && reaches(now - *asked_, config_.stall_warning)) {
    warn_of_silence(now - *std::exchange(asked_, now));
  }
}

// With the peer timeout off, nothing else would tell of a frozen rank.
void Inquest::warn_of_silence(Time waited) const {
  std::vector<int> silent = members_of("", static_cast<int>(size_));
  for (const Answer& answer : answers_) std::erase(silent, answer.rank);
  log_.warning(fmt::format("operations have stalled, and for {} no word has come from {}",
                           format_time(waited), describe_ranks(silent)));
}

void Inquest::take(Complaint complaint, Time now) {
  // Many ranks complain of one stall, at slightly different times.
  const bool is_news = !last_warning_ || now - *last_warning_ > config_.stall_warning / 10 * 9;
  if (!is_news && !reaches(complaint.age, config_.stall_timeout)) return;
  last_warning_ = now;
  if (open_) {
    next_ = std::move(complaint);
  } else {
    inquire(std::move(complaint));
  }
}

void Inquest::inquire(Complaint complaint) {
  if (!negotiator_.decree(Inquiry{complaint.subjects})) return;
  verdicts_at_inquiry_ = negotiator_.verdicts();
  open_ = std::move(complaint);
}

void Inquest::take(Answer answer) {
  answers_.push_back(std::move(answer));
  if (answers_.size() < size_) return;
  std::sort(answers_.begin(), answers_.end(),
            [](const Answer& left, const Answer& right) { return left.rank < right.rank; });
  judge();
  answers_.clear();
  open_.reset();
  asked_.reset();
  if (auto next = std::exchange(next_, std::nullopt)) inquire(std::move(*next));
}

bool Inquest::deadlocked() const {
  return negotiator_.verdicts() == verdicts_at_inquiry_ &&
         std::all_of(answers_.begin(), answers_.end(), [&](const Answer& answer) {
           return reaches(answer.blocked, config_.deadlock_timeout);
         });
}

void Inquest::judge() {
  std::string cause;
  if (open_->subjects.empty()) {
    if (!deadlocked()) return;
    cause = fmt::format(
        "all ranks have waited {} (ROUNDEL_DEADLOCK_TIMEOUT_SECONDS) for operations that cannot "
        "match:\n{}",
        format_time(config_.deadlock_timeout), describe_waits(answers_));
  } else {
    const std::string missing = describe_missing(open_->subjects, answers_);
    if (missing.empty()) return;
    const std::string report =
        fmt::format("operations have stalled for {}. Missing ranks:\n{}\nMeanwhile:\n{}",
                    format_time(open_->age), missing, describe_waits(answers_));
    if (!reaches(open_->age, config_.stall_timeout)) return log_.warning(report);
    cause = "ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS has passed: " + report;
  }
  negotiator_.close({cause, ErrorCode::Stalled});
}

}  // namespace roundel::detail
