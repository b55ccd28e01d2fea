#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <boost/unordered/unordered_flat_set.hpp>

#include "protocol/messages.hpp"
#include "protocol/tree.hpp"

namespace roundel::detail {

/// Merges a rank's own votes with those of its children. It holds only what is still undecided.
///
/// A *voter* is this rank or one of its children, and stands for the members of the vote's process
/// set below it. It is not waited for if it has none, or if they have all joined.
class Tally {
 public:
  Tally(const Tree& tree, int rank);

  /// When this vote was the last one missing, returns true and leaves the merged vote in `vote`.
  bool add(int voter, Vote& vote);
  /// For a rank of the subtree. Gives the votes that were waiting for it alone.
  std::vector<Vote> join(int rank);
  void forget_joins();

  [[nodiscard]] int joined_count() const { return joined_count_; }
  [[nodiscard]] std::size_t open_count() const { return open_.size(); }

 private:
  /// Bit 0 is this rank; bit i + 1 is its i-th child.
  using Voters = std::uint32_t;

  struct Ballot {
    Vote merged;
    Voters voters = 0;
  };

  struct ByKey {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    static std::string_view key(std::string_view text) { return text; }
    static std::string_view key(const Ballot* ballot) { return ballot->merged.key; }
    std::size_t operator()(const auto& value) const {
      return std::hash<std::string_view>{}(key(value));
    }
    bool operator()(const auto& left, const auto& right) const { return key(left) == key(right); }
  };

  Voters needed_for(std::string_view key);
  [[nodiscard]] std::vector<int> members_behind(Voters voters, std::string_view key) const;
  void merge(Ballot& ballot, Voters voter, Vote& vote) const;
  void close(Ballot* ballot, Vote& vote);

  const Tree& tree_;
  /// By rank; 0 outside the subtree.
  std::vector<Voters> voter_of_;
  std::vector<bool> joined_;
  int joined_count_ = 0;
  Voters everyone_;
  /// A cache, by scope.
  std::map<std::string, Voters, std::less<>> needed_;
  boost::unordered_flat_set<Ballot*, ByKey, ByKey> open_;
  // Ballots are reused, since a step of training opens and closes thousands.
  std::deque<Ballot> ballots_;
  std::vector<Ballot*> spare_;
};

}  // namespace roundel::detail
