#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/shm/host.hpp"
#include "transport/task.hpp"

namespace roundel::detail {

/// The ranks that run a batch, including this one. A collective sees them as if they were the whole
/// job: numbered from 0, with their own host numbers and local ranks.
class ActiveGroup {
 public:
  /// `job_ranks` must be in ascending order.
  ActiveGroup(const Host& host, std::vector<int> job_ranks);

  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] int size() const { return layout_.size(); }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int host() const { return layout_.host_of(rank_); }
  [[nodiscard]] int local_rank() const { return layout_.local_rank(rank_); }
  [[nodiscard]] int local_size() const { return static_cast<int>(neighbours_.size()); }
  [[nodiscard]] bool spans_hosts() const { return layout_.host_count() > 1; }
  [[nodiscard]] int job_rank(int rank) const { return job_ranks_[rank]; }
  [[nodiscard]] const std::vector<int>& job_ranks() const { return job_ranks_; }
  /// The inverse of job_rank().
  [[nodiscard]] int rank_of(int job_rank) const;

  [[nodiscard]] Segment& segment(int local) const { return host_.segment(neighbours_[local]); }
  [[nodiscard]] std::byte* staging_buffer(int local) const {
    return host_.staging_buffer(neighbours_[local]);
  }
  [[nodiscard]] std::size_t staging_size() const { return host_.staging_size(); }
  [[nodiscard]] std::byte* arena_base(int local) const {
    return host_.arena_base(neighbours_[local]);
  }

  /// `index` counts all of the job's batches, so that a rank's barrier counter only grows,
  /// whichever groups it is in.
  void begin_batch(std::uint64_t index) { next_barrier_ = index << kStepBits; }
  /// The first half of a barrier among the group's ranks on this host. It publishes this rank's
  /// writes, and signals that its reads are done. All those ranks must call it the same number of
  /// times. Each collective ends with it, and the next one awaits all_arrived() before it writes to
  /// a staging buffer.
  void arrive();
  /// The second half of the barrier: waits until the other ranks have reached this rank's last
  /// arrive().
  [[nodiscard]] auto all_arrived() {
    return Until([this] { return have_all_arrived(); });
  }

 private:
  static constexpr int kStepBits = 26;

  bool have_all_arrived();

  const Host& host_;
  std::vector<int> job_ranks_;
  Layout layout_;
  int rank_;
  /// For each local rank of the group, its local rank in the job.
  std::vector<int> neighbours_;
  std::uint64_t next_barrier_ = 0;
  std::uint64_t barrier_ = 0;
  /// The local ranks below this are known to have reached `barrier_`.
  int arrived_ = 0;
};

}  // namespace roundel::detail
