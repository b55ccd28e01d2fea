#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "transport/channel.hpp"
#include "transport/shm/host.hpp"

namespace roundel::detail {

/// Lets all ranks exchange a hash and a few bytes in one step. In each *round*, every rank fills
/// one slot: it offers a hash, or declines. The round *matches* if all offer the same hash.
///
/// A slot is never taken back, so all ranks see the same outcome. Rounds alternate between two
/// slots. A rank fills one only after all ranks have filled the other, and so have read this one.
class EagerSlots {
 public:
  enum class Outcome : std::uint8_t { Pending, Matched, Failed };

  EagerSlots(const Host& host, Channel& channel);

  /// Whether this rank may fill a slot now. Always false unless the job has one host or two ranks.
  bool is_open();
  /// Whether another rank has filled its slot of the open round.
  [[nodiscard]] bool has_begun() const;

  /// Write the payload here before offer().
  [[nodiscard]] std::byte* payload() const { return slot(rank_).payload.data(); }
  void offer(std::uint64_t hash, Time time, std::size_t bytes) { fill(hash | 1, time, bytes); }
  void decline() { fill(kDeclined, {}, 0); }

  /// The outcome of this rank's offer.
  [[nodiscard]] Outcome outcome() const;
  /// After a match, the slot holds that rank's offer until the next is_open().
  [[nodiscard]] EagerSlot& slot(int rank) const { return (*slots_[rank])[round_ % 2]; }

  /// Takes a message from the Channel, and returns false if it is not a slot.
  bool receive(int peer, std::string_view message);

 private:
  using Pair = std::array<EagerSlot, 2>;

  static constexpr std::uint64_t kDeclined = 0;

  [[nodiscard]] Outcome look() const;
  void fill(std::uint64_t hash, Time time, std::size_t bytes);

  const Host& host_;
  Channel& channel_;
  int rank_;
  /// By rank. Empty if the job is too large.
  std::vector<Pair*> slots_;
  /// The copy of the other rank's slots, if that rank is on another host.
  std::unique_ptr<Pair> remote_;
  std::string message_;
  std::uint64_t round_ = 1;
  bool has_filled_ = false;
};

}  // namespace roundel::detail
