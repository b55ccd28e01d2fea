#pragma once

#include <optional>
#include <string>
#include <vector>

#include "protocol/negotiator.hpp"
#include "util/config.hpp"

namespace roundel::detail {

/// Runs on rank 0. Finds out why operations do not complete, by asking all ranks.
///
/// A job is deadlocked if every rank has long been blocked in a wait, and the log has stood still
/// from before that until the last answer. One rank that does anything else makes it a mere stall.
class Inquest {
 public:
  Inquest(Negotiator& negotiator, int size, Config config, const Log& log);

  /// `blocked` is for how long rank 0 has been; only it need watch for a deadlock.
  void tick(Time now, Time blocked);
  void take(Complaint complaint, Time now);
  void take(Answer answer);

 private:
  void inquire(Complaint complaint);
  [[nodiscard]] bool deadlocked() const;
  void judge();
  void warn_of_silence(Time waited) const;

  Negotiator& negotiator_;
  std::size_t size_;
  Config config_;
  const Log& log_;
  std::uint64_t verdicts_ = 0;
  /// When `verdicts_` last changed.
  std::optional<Time> last_verdict_;
  std::optional<Time> last_warning_;
  /// What the open inquiry is about. It has no subjects if it looks for a deadlock.
  std::optional<Complaint> open_;
  std::optional<Complaint> next_;
  std::uint64_t verdicts_at_inquiry_ = 0;
  std::optional<Time> asked_;
  std::vector<Answer> answers_;
};

}  // namespace roundel::detail
