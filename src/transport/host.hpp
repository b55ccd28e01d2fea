#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/config.hpp"
#include "core/layout.hpp"
#include "transport/arena.hpp"
#include "transport/network.hpp"
#include "transport/segment.hpp"
#include "transport/task.hpp"

namespace roundel::detail {

/// The ranks that share memory with this one: their segments, slots and arenas, by local rank.
class Host {
 public:
  /// All ranks construct theirs together. If any cannot share, each rank becomes a host of its own.
  Host(Network& network, const Config& config, const Log& log);

  /// Who shares memory, which is not always who shares a machine.
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int local_rank() const { return local_rank_; }
  [[nodiscard]] int local_size() const { return static_cast<int>(segments_.size()); }
  [[nodiscard]] bool spans_hosts() const { return layout_.host_count() > 1; }

  [[nodiscard]] Segment& segment(int local) const {
    return *reinterpret_cast<Segment*>(segments_[local]->data());
  }
  [[nodiscard]] std::byte* slot(int local) const {
    return segments_[local]->data() + sizeof(Segment);
  }
  /// The same on all hosts.
  [[nodiscard]] std::size_t slot_size() const { return slot_size_; }
  [[nodiscard]] std::shared_ptr<void> slot_owner() const { return segments_[local_rank_]; }

  /// Null if there is none; arena_problem() then says why, unless it was switched off.
  [[nodiscard]] const std::shared_ptr<Arena>& arena() const { return arena_; }
  [[nodiscard]] const std::string& arena_problem() const { return arena_problem_; }
  [[nodiscard]] std::byte* arena_base(int local) const { return arenas_[local]->data(); }

  /// Publishes what this rank has written, and that it is done with what it has read. All ranks of
  /// a host call it equally often in a collective. Each collective ends with it, and the next one
  /// awaits all_arrived() before it writes to a slot.
  void arrive();
  /// Awaits that the other ranks have made as many calls of arrive() as this one.
  [[nodiscard]] auto all_arrived() {
    return Until([this] { return have_all_arrived(); });
  }

 private:
  bool share_segments(Network& network, const Log& log);
  void share_arenas(Network& network, const Config& config);
  bool have_all_arrived();

  Layout layout_;
  int rank_;
  int local_rank_ = 0;
  std::size_t slot_size_;
  std::vector<std::shared_ptr<SharedMemory>> segments_;
  std::vector<std::shared_ptr<SharedMemory>> arenas_;
  std::shared_ptr<Arena> arena_;
  std::string arena_problem_;
  std::uint64_t mark_ = 0;
  /// The local ranks below this are known to have reached `mark_`.
  int arrived_ = 0;
};

}  // namespace roundel::detail
