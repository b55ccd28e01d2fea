#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "transport/bootstrap/bootstrap.hpp"
#include "transport/shm/arena.hpp"
#include "transport/shm/segment.hpp"
#include "util/config.hpp"
#include "util/layout.hpp"
#include "util/time.hpp"

namespace roundel::detail {

/// The ranks that share memory with this one: their segments, staging buffers and arenas, by local
/// rank.
class Host {
 public:
  /// All ranks construct theirs together. If any cannot share, each rank becomes a host of its own.
  Host(Bootstrap& bootstrap, const Config& config, const Log& log);

  /// Which ranks share memory. Ranks on one machine may be unable to.
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int local_rank() const { return local_rank_; }
  [[nodiscard]] int local_size() const { return static_cast<int>(segments_.size()); }
  [[nodiscard]] bool spans_hosts() const { return layout_.host_count() > 1; }

  [[nodiscard]] Segment& segment(int local) const {
    return *reinterpret_cast<Segment*>(segments_[local]->data());
  }
  [[nodiscard]] std::byte* staging_buffer(int local) const {
    return segments_[local]->data() + sizeof(Segment);
  }
  /// The size is the same on all hosts.
  [[nodiscard]] std::size_t staging_size() const { return staging_size_; }
  [[nodiscard]] std::shared_ptr<void> staging_owner() const { return segments_[local_rank_]; }

  /// Null if there is none; arena_problem() then says why, unless it was switched off.
  [[nodiscard]] const std::shared_ptr<Arena>& arena() const { return arena_; }
  [[nodiscard]] const std::string& arena_problem() const { return arena_problem_; }
  [[nodiscard]] std::byte* arena_base(int local) const { return arenas_[local]->data(); }

  /// Add it to this host's steady_time() to get rank 0's.
  [[nodiscard]] Time clock_offset() const {
    return Time(segment(0).clock_offset.load(std::memory_order_relaxed));
  }
  /// Only the host's leader may call this.
  void set_clock_offset(Time offset) const { segment(0).clock_offset = offset.count(); }

 private:
  bool share_segments(Bootstrap& bootstrap, const Log& log);
  void share_arenas(Bootstrap& bootstrap, const Config& config);

  Layout layout_;
  int rank_;
  int local_rank_ = 0;
  std::size_t staging_size_;
  std::vector<std::shared_ptr<SharedMemory>> segments_;
  std::vector<std::shared_ptr<SharedMemory>> arenas_;
  std::shared_ptr<Arena> arena_;
  std::string arena_problem_;
};

}  // namespace roundel::detail
