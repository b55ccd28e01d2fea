#pragma once

#include <optional>
#include <string>
#include <vector>

#include "protocol/negotiator.hpp"
#include "util/config.hpp"

namespace roundel::detail {

/// Runs on rank 0. Finds out why operations do not complete, by querying all ranks.
///
/// A job is deadlocked if every rank has long been blocked in a wait, and no operation was decided
/// from before those waits until the last reply. If any rank is doing something else, it is only a
/// stall.
class StallInspector {
 public:
  StallInspector(Negotiator& negotiator, int size, Config config, const Log& log);

  /// `blocked` is how long rank 0 has been waiting. A deadlock blocks every rank, so watching rank
  /// 0 is enough.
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
  /// The notice that the open query is about. It lists no operations if the query looks for a
  /// deadlock.
  std::optional<StallNotice> open_;
  std::optional<StallNotice> next_;
  std::uint64_t decided_at_query_ = 0;
  std::optional<Time> asked_;
  std::vector<StallReply> replies_;
};

}  // namespace roundel::detail
