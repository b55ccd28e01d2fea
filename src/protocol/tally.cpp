#include "protocol/tally.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace roundel::detail {

static_assert(2 * Tree::kFanOut + 1 < 32, "a ballot has one bit for each voter");

Tally::Tally(const Tree& tree, int rank)
    : tree_(tree), rank_(rank), everyone_((2U << tree.children(rank).size()) - 1) {}

bool Tally::add(int voter, Vote& vote) {
  const std::uint32_t bit = bit_of(voter);
  if (bit == everyone_) return true;

  const auto found = open_.find(std::string_view(vote.name));
  if (found == open_.end()) {
    if (spare_.empty()) spare_.push_back(&ballots_.emplace_back());
    Ballot* ballot = spare_.back();
    spare_.pop_back();
    ballot->merged = std::move(vote);
    ballot->voters = bit;
    open_.insert(ballot);
    return false;
  }

  Ballot* ballot = *found;
  if ((ballot->voters & bit) != 0) fail(ErrorCode::System, "rank {} voted twice", voter);
  merge(*ballot, bit, vote);
  if (ballot->voters != everyone_) return false;
  open_.erase(found);
  vote = std::move(ballot->merged);
  spare_.push_back(ballot);
  return true;
}

std::uint32_t Tally::bit_of(int voter) const {
  if (voter == rank_) return 1;
  const std::vector<int>& children = tree_.children(rank_);
  return 2U << (std::find(children.begin(), children.end(), voter) - children.begin());
}

std::vector<int> Tally::ranks_behind(std::uint32_t voters) const {
  std::vector<int> ranks;
  if ((voters & 1) != 0) ranks.push_back(rank_);
  for (const int child : tree_.children(rank_)) {
    if ((voters & bit_of(child)) == 0) continue;
    const std::vector<int> below = tree_.subtree(child);
    ranks.insert(ranks.end(), below.begin(), below.end());
  }
  return ranks;
}

void Tally::merge(Ballot& ballot, std::uint32_t voter, Vote& vote) const {
  Vote& merged = ballot.merged;
  // Ranks are listed only once they disagree, so an ordinary vote does not grow with the job.
  if (!merged.factions.empty() || !vote.factions.empty() || merged.signature != vote.signature) {
    if (merged.factions.empty()) {
      merged.factions.push_back({merged.signature, ranks_behind(ballot.voters)});
    }
    if (vote.factions.empty()) vote.factions.push_back({vote.signature, ranks_behind(voter)});
    merged.factions.insert(merged.factions.end(), vote.factions.begin(), vote.factions.end());
  }
  merged.in_arena &= vote.in_arena;
  merged.extents.insert(merged.extents.end(), vote.extents.begin(), vote.extents.end());
  ballot.voters |= voter;
}

}  // namespace roundel::detail
