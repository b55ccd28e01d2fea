#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "collectives/fused_view.hpp"
#include "collectives/active_group.hpp"

namespace roundel::detail {

/// What alltoall and reducescatter share. Each rank has a *parcel* for every rank, which it passes
/// on in rounds, through a *cell* of its slot. A parcel in the arena is read where it lies.
///
/// Rounds alternate between two sets of cells, so one can be filled while the other is read.
class Cells {
 public:
  struct Plan {
    /// By destination. They must outlive the collective.
    std::span<const Pieces> parcels;
    // The rest is the same on all ranks.
    /// The elements in the longest parcel of any rank.
    std::size_t longest;
    /// No parcel has more.
    std::size_t tensors;
    bool in_arena;
  };

  explicit Cells(const Host& host);

  /// `element_room` is the most bytes that an element takes on its way.
  void prepare(Team& team, const Plan& plan, std::size_t element_room);

  [[nodiscard]] std::size_t rounds() const { return rounds_; }
  [[nodiscard]] bool in_arena() const { return in_arena_; }
  /// The elements of a parcel that a round carries.
  [[nodiscard]] Range portion(const Pieces& parcel, std::size_t round) const {
    return parcel.all().chunk(round, cell_elements_);
  }

  /// Awaits that the slot is free, and tells the neighbours where the parcels lie in the arena.
  Task open();
  /// Ends a step. The neighbours' cells of its round are then filled, and those of the round before
  /// have been read. After the last step, nobody reads this rank's tensors.
  Task meet(std::size_t step, std::size_t last_step);

  /// Copies a round of this rank's parcel to its cell, and gives the cell.
  std::span<std::byte> stage(int destination, std::size_t round) const;  // NOLINT(*-nodiscard)
  [[nodiscard]] std::byte* cell(int local, int destination, std::size_t round) const;
  /// Where a neighbour holds a span of its parcel.
  [[nodiscard]] const std::byte* find(int local, int destination, std::size_t round,
                                      const Pieces::Span& span) const;

  // Private cells for the network, with an index below the team's size.
  [[nodiscard]] std::byte* inbox(int index, std::size_t round) const;
  [[nodiscard]] std::byte* outbox(int index, std::size_t round) const;
  [[nodiscard]] std::shared_ptr<void> buffer_owner() const { return mail_; }

 private:
  [[nodiscard]] std::size_t offset_of(int index, std::size_t round) const {
    return (round % 2 * team_->size() + index) * cell_bytes_;
  }

  /// Only in a job that spans hosts.
  std::shared_ptr<SharedMemory> mail_;
  Team* team_ = nullptr;
  Plan plan_{};
  bool in_arena_ = false;
  std::size_t cell_bytes_ = 0;
  std::size_t cell_elements_ = 0;
  std::size_t rounds_ = 0;
};

}  // namespace roundel::detail
