#pragma once

#include <cstddef>
#include <string_view>

#include "util/collective.hpp"

namespace roundel::bench {

using detail::Collective;

constexpr int kBroadcastRoot = 0;

/// Says what is timed, what the reported size means, and how busbw is computed.
std::string_view describe(Collective collective);
/// busbw / algbw.
double bus_factor(Collective collective, int ranks);

constexpr bool reduces(Collective collective) {
  return collective == Collective::Allreduce || collective == Collective::Reducescatter;
}

/// One call of a collective, in elements on each rank.
struct Problem {
  /// Rounds `wanted` down so that the ranks' shares are equal, if the collective has shares. Each
  /// share keeps at least one element.
  Problem(Collective collective, std::size_t wanted, int ranks);

  [[nodiscard]] bool in_place() const;
  [[nodiscard]] std::size_t share() const { return elements / ranks; }
  [[nodiscard]] std::size_t inputs() const;
  [[nodiscard]] std::size_t outputs() const;

  Collective collective;
  /// The larger of input and output, which is the size that is reported.
  std::size_t elements;
  int ranks;
};

}  // namespace roundel::bench
