#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace roundel::detail {

/// `Join` and `Exit` stay last: statistics are kept for the values up to `Join`.
enum class Collective : std::uint8_t {
  Allreduce,
  Broadcast,
  Allgather,
  Barrier,
  Alltoall,
  Reducescatter,
  Join,
  Exit,
};

/// In the order of `Collective`.
constexpr auto kCollectiveNames =
    std::to_array<std::string_view>({"allreduce", "broadcast", "allgather", "barrier", "alltoall",
                                     "reducescatter", "join", "exit"});
static_assert(kCollectiveNames.size() == static_cast<std::size_t>(Collective::Exit) + 1);

constexpr std::string_view to_string(Collective collective) {
  const auto index = static_cast<std::size_t>(collective);  // It may come from a damaged message.
  return index < kCollectiveNames.size() ? kCollectiveNames[index] : "operation";
}

}  // namespace roundel::detail
