#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string_view>
#include <vector>

#include <boost/unordered/unordered_flat_set.hpp>

#include "protocol/messages.hpp"
#include "protocol/tree.hpp"

namespace roundel::detail {

/// Merges a rank's own votes with those of its children. It holds only what is still undecided.
class Tally {
 public:
  Tally(const Tree& tree, int rank);

  /// `voter` is this rank or one of its children. When its vote was the last one missing, this
  /// returns true and leaves the merged vote in `vote`.
  bool add(int voter, Vote& vote);

  [[nodiscard]] std::size_t open_count() const { return open_.size(); }

 private:
  struct Ballot {
    Vote merged;
    /// Bit 0 is this rank; bit i + 1 is its i-th child.
    std::uint32_t voters = 0;
  };

  struct ByName {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    static std::string_view name(std::string_view text) { return text; }
    static std::string_view name(const Ballot* ballot) { return ballot->merged.name; }
    std::size_t operator()(const auto& key) const {
      return std::hash<std::string_view>{}(name(key));
    }
    bool operator()(const auto& left, const auto& right) const { return name(left) == name(right); }
  };

  [[nodiscard]] std::uint32_t bit_of(int voter) const;
  [[nodiscard]] std::vector<int> ranks_behind(std::uint32_t voters) const;
  void merge(Ballot& ballot, std::uint32_t voter, Vote& vote) const;

  const Tree& tree_;
  int rank_;
  std::uint32_t everyone_;
  boost::unordered_flat_set<Ballot*, ByName, ByName> open_;
  // Ballots are reused, since a step of training opens and closes thousands.
  std::deque<Ballot> ballots_;
  std::vector<Ballot*> spare_;
};

}  // namespace roundel::detail
