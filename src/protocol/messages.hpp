#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include <boost/container/small_vector.hpp>

#include "core/reducer.hpp"

namespace roundel::detail {

enum class Collective : std::uint8_t { Allreduce, Broadcast, Allgather, Barrier };

/// All that ranks must agree on. Fields that a collective does not use keep their defaults.
struct Signature {
  Collective collective = Collective::Barrier;
  Reduction reduction{};
  int root = 0;
  /// For allgather, the shape of one row.
  boost::container::small_vector<std::int64_t, 4> shape{};

  bool operator==(const Signature&) const = default;
};

/// How many rows a rank adds to an allgather.
struct Extent {
  int rank = 0;
  std::int64_t rows = 0;
};

/// Ranks that submitted the same signature.
struct Faction {
  Signature signature{};
  std::vector<int> ranks{};
};

/// Says that all ranks of the sender's subtree have submitted `name`.
struct Vote {
  std::string name{};
  Signature signature{};
  bool in_arena = false;
  std::vector<Extent> extents{};
  /// Empty while the subtree agrees; otherwise it accounts for each of its ranks.
  std::vector<Faction> factions{};
};

/// Operations of one kind that run as one collective.
struct Batch {
  struct Entry {
    std::string name{};
    /// For allgather, by rank.
    std::vector<std::int64_t> rows{};
  };
  std::vector<Entry> entries{};
  bool in_arena = false;
};

/// Fails an operation on every rank.
struct Rejection {
  std::string name{};
  std::string message{};
};

/// Ends the job's engines. It travels up from the rank that leaves, and down as the last decision.
struct Closure {
  int rank = 0;
  /// Empty for an orderly shutdown. Otherwise earlier decisions are abandoned too.
  std::string failure{};
};

/// One entry of the log, which every rank carries out in the same order.
using Decision = std::variant<Batch, Rejection, Closure>;

/// A child's last message, so that no message is left unread at the end.
struct Farewell {};

using Report = std::variant<Vote, Closure, Farewell>;

}  // namespace roundel::detail
