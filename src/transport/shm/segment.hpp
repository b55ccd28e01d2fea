#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "transport/shm/notifier.hpp"
#include "transport/shm/pipe.hpp"
#include "util/time.hpp"

namespace roundel::detail {

/// What one rank offers in one round; see EagerSlots. A tiny payload shares the first cache line.
struct alignas(kCacheSeparation) EagerSlot {
  static constexpr std::size_t kCapacity = 257 * kKiB;
  static constexpr std::size_t kHeaderBytes = 32;

  /// A store to `round` publishes the other fields.
  std::atomic<std::uint64_t> round;
  std::uint64_t hash;
  Time time;
  alignas(kHeaderBytes) std::array<std::byte, kCapacity> payload;
};

/// The head of each rank's shared memory; its staging buffer follows. All zeros is the initial
/// state.
struct alignas(4096) Segment {
  /// Where one tensor of a batch lies in this rank's arena.
  struct ArenaLocation {
    std::uint64_t input;
    std::uint64_t output;
  };
  static constexpr std::size_t kMaxLocations = 4096;

  alignas(kCacheSeparation) Notifier notifier;
  /// This rank's barrier counter; see ActiveGroup::arrive().
  alignas(kCacheSeparation) std::atomic<std::uint64_t> barrier_counter;
  /// Used only in the segment of a host's leader; see Host::clock_offset().
  alignas(kCacheSeparation) std::atomic<std::int64_t> clock_offset;
  std::array<EagerSlot, 2> eager_slots;
  SharedPipe to_parent;
  SharedPipe from_parent;
  std::array<ArenaLocation, kMaxLocations> locations;
};

}  // namespace roundel::detail
