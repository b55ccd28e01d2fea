#pragma once

#include <cstddef>
#include <vector>

#include "protocol/messages.hpp"

namespace roundel::detail {

/// Runs on rank 0. Turns the operations that all members have submitted into decisions, fusing what
/// it can.
class Sequencer {
 public:
  /// Limits how long a batch's first operation has to wait for its last.
  static constexpr std::size_t kMaxBatchEntries = 4096;

  explicit Sequencer(std::size_t fusion_threshold) : fusion_threshold_(fusion_threshold) {}

  /// `request.absent` must be in ascending order.
  void add(ReadyRequest&& request);
  /// Operations that are added later are never fused into a batch before this decision.
  void add(Decision decision);

  /// The decisions since the last clear(), in the order of the log.
  std::vector<Decision>& decisions() { return decisions_; }
  void clear();

 private:
  /// A batch that may still grow.
  struct OpenBatch {
    Action action;
    std::size_t bytes;
    std::size_t index;
  };

  Batch& batch_for(ReadyRequest& request);

  std::size_t fusion_threshold_;
  std::vector<Decision> decisions_;
  std::vector<OpenBatch> open_;
};

}  // namespace roundel::detail
