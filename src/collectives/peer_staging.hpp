#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "collectives/fused_view.hpp"
#include "collectives/active_group.hpp"

namespace roundel::detail {

/// What alltoall and reducescatter share. Each rank has a *payload* for every rank, which it passes
/// on in rounds, through a *region* of its staging buffer. A payload in the arena is read where it lies.
///
/// Rounds alternate between two sets of regions, so one can be filled while the other is read.
class PeerStaging {
 public:
  struct Plan {
    /// By destination. They must outlive the collective.
    std::span<const FusedView> payloads;
    // The rest is the same on all ranks.
    /// The elements in the longest payload of any rank.
    std::size_t longest;
    /// No payload has more.
    std::size_t tensors;
    bool in_arena;
  };

  explicit PeerStaging(const Host& host);

  /// `element_room` is the most bytes that an element takes on its way.
  void prepare(ActiveGroup& group, const Plan& plan, std::size_t element_room);

  [[nodiscard]] std::size_t rounds() const { return rounds_; }
  [[nodiscard]] bool in_arena() const { return in_arena_; }
  /// The elements of a payload that a round carries.
  [[nodiscard]] Range portion(const FusedView& payload, std::size_t round) const {
    return payload.all().chunk(round, region_elements_);
  }

  /// Awaits that the staging buffer is free, and tells the neighbours where the payloads lie in the arena.
  Task open();
  /// Ends a step. The neighbours' regions of its round are then filled, and those of the round before
  /// have been read. After the last step, nobody reads this rank's tensors.
  Task end_step(std::size_t step, std::size_t last_step);

  /// Copies a round of this rank's payload to its region, and gives the region.
  std::span<std::byte> stage(int destination, std::size_t round) const;  // NOLINT(*-nodiscard)
  [[nodiscard]] std::byte* region(int local, int destination, std::size_t round) const;
  /// Where a neighbour holds a span of its payload.
  [[nodiscard]] const std::byte* find(int local, int destination, std::size_t round,
                                      const FusedView::Span& span) const;

  // Private regions for the network, with an index below the group's size.
  [[nodiscard]] std::byte* inbox(int index, std::size_t round) const;
  [[nodiscard]] std::byte* outbox(int index, std::size_t round) const;
  [[nodiscard]] std::shared_ptr<void> buffer_owner() const { return network_buffers_; }

 private:
  [[nodiscard]] std::size_t offset_of(int index, std::size_t round) const {
    return (round % 2 * group_->size() + index) * region_bytes_;
  }

  /// Only in a job that spans hosts.
  std::shared_ptr<SharedMemory> network_buffers_;
  ActiveGroup* group_ = nullptr;
  Plan plan_{};
  bool in_arena_ = false;
  std::size_t region_bytes_ = 0;
  std::size_t region_elements_ = 0;
  std::size_t rounds_ = 0;
};

}  // namespace roundel::detail
