#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "collectives/active_group.hpp"
#include "collectives/fused_view.hpp"

namespace roundel::detail {

/// Staging for alltoall and reducescatter. Each rank has a *payload* for every peer, and passes it
/// on in rounds through that peer's *region* of its staging buffer. A payload in the arena is read
/// in place.
///
/// Rounds alternate between two sets of regions, so one can be filled while the other is read.
class PeerStaging {
 public:
  struct Plan {
    /// Indexed by destination rank. They must outlive the collective.
    std::span<const FusedView> payloads;
    // The rest is the same on all ranks.
    /// The elements in the longest payload of any rank.
    std::size_t longest;
    /// The largest number of tensors in any payload.
    std::size_t tensors;
    bool in_arena;
  };

  explicit PeerStaging(const Host& host);

  /// `element_room` is the largest size, in bytes, that an element has while it is in transit.
  void prepare(ActiveGroup& group, const Plan& plan, std::size_t element_room);

  [[nodiscard]] std::size_t rounds() const { return rounds_; }
  [[nodiscard]] bool in_arena() const { return in_arena_; }
  /// The elements of a payload that a round carries.
  [[nodiscard]] Range portion(const FusedView& payload, std::size_t round) const {
    return payload.all().chunk(round, region_elements_);
  }

  /// Waits until the staging buffer is free, and tells the host's other ranks where the payloads
  /// are in the arena.
  Task open();
  /// Synchronizes the host's ranks. Afterwards their regions for this step's round are filled, and
  /// those of the previous round have been read. After the last step, no rank reads this rank's
  /// tensors.
  Task end_step(std::size_t step, std::size_t last_step);

  /// Copies one round of the payload for `destination` to its region, and returns the region.
  std::span<std::byte> stage(int destination, std::size_t round) const;  // NOLINT(*-nodiscard)
  [[nodiscard]] std::byte* region(int local, int destination, std::size_t round) const;
  /// The address at which another rank of this host holds a span of its payload.
  [[nodiscard]] const std::byte* find(int local, int destination, std::size_t round,
                                      const FusedView::Span& span) const;

  // Private regions for network transfers. `index` must be less than the group's size.
  [[nodiscard]] std::byte* inbox(int index, std::size_t round) const;
  [[nodiscard]] std::byte* outbox(int index, std::size_t round) const;
  [[nodiscard]] std::shared_ptr<void> buffer_owner() const { return network_buffers_; }

 private:
  [[nodiscard]] std::size_t offset_of(int index, std::size_t round) const {
    return (round % 2 * group_->size() + index) * region_bytes_;
  }

  /// Allocated only if the job spans hosts.
  std::shared_ptr<SharedMemory> network_buffers_;
  ActiveGroup* group_ = nullptr;
  Plan plan_{};
  bool in_arena_ = false;
  std::size_t region_bytes_ = 0;
  std::size_t region_elements_ = 0;
  std::size_t rounds_ = 0;
};

}  // namespace roundel::detail
