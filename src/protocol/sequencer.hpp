#pragma once

#include <cstddef>
#include <vector>

#include "protocol/messages.hpp"

namespace roundel::detail {

/// Runs on rank 0. Turns the votes that all ranks have cast into decisions, fusing what it can.
class Sequencer {
 public:
  /// Bounds the table of addresses that ranks exchange for a batch in the arena.
  static constexpr std::size_t kMaxBatchEntries = 4096;

  explicit Sequencer(std::size_t fusion_threshold) : fusion_threshold_(fusion_threshold) {}

  void add(Vote&& vote);
  void add(Closure closure) { decisions_.emplace_back(std::move(closure)); }

  /// The decisions since the last clear(), in the order of the log.
  std::vector<Decision>& decisions() { return decisions_; }
  void clear();

 private:
  /// A batch that may still grow.
  struct Open {
    Collective collective;
    Reduction reduction;
    int root;
    bool in_arena;
    std::size_t bytes;
    std::size_t index;
  };

  Batch& batch_for(const Vote& vote);

  std::size_t fusion_threshold_;
  std::vector<Decision> decisions_;
  std::vector<Open> open_;
};

}  // namespace roundel::detail
