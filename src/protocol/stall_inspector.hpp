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
class StallInspector {
 public:
  StallInspector(Negotiator& negotiator, int size, Config config, const Log& log);

  /// `blocked` is for how long rank 0 has been; only it need watch for a deadlock.
  void tick(Time now, Time blocked);
  void take(StallNotice stall_notice, Time now);
  void take(StallReply reply);

 private:
  void send_query(StallNotice stall_notice);
  [[nodiscard]] bool deadlocked() const;
  void evaluate();
  void warn_of_silence(Time waited) const;

  Negotiator& negotiator_;
  std::size_t size_;
  Config config_;
  const Log& log_;
  std::uint64_t decided_count_ = 0;
  /// When `decided_count_` last changed.
  std::optional<Time> last_decided_;
  std::optional<Time> last_warning_;
  /// What the open stall query is about. It has no subjects if it looks for a deadlock.
  std::optional<StallNotice> open_;
  std::optional<StallNotice> next_;
  std::uint64_t decided_at_query_ = 0;
  std::optional<Time> asked_;
  std::vector<StallReply> replies_;
};

}  // namespace roundel::detail
