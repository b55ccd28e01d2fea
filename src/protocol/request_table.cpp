#include "protocol/request_table.hpp"

#include <algorithm>

#include "protocol/keys.hpp"
#include "util/fail.hpp"
#include "util/names.hpp"

namespace roundel::detail {
namespace {

static_assert(2 * Tree::kFanOut + 1 < 32, "a ballot has one bit for each voter");

constexpr std::size_t kMaxCachedScopes = 4096;

template <class T>
void move_to_end(std::vector<T>& from, std::vector<T>& to) {
  std::move(from.begin(), from.end(), std::back_inserter(to));
}

}  // namespace

Tally::Tally(const Tree& tree, int rank)
    : tree_(tree),
      voter_of_(tree.size()),
      joined_(tree.size()),
      everyone_((2U << tree.children(rank).size()) - 1) {
  Voters bit = voter_of_[rank] = 1;
  for (const int child : tree.children(rank)) {
    bit <<= 1;
    for (const int below : tree.subtree(child)) voter_of_[below] = bit;
  }
}

bool Tally::add(int voter, Vote& vote) {
  const Voters bit = voter_of_[voter];
  const Voters needed = needed_for(vote.key);
  if (bit == needed && joined_count_ == 0) return true;

  Ballot* ballot = nullptr;
  if (const auto found = open_.find(std::string_view(vote.key)); found != open_.end()) {
    ballot = *found;
    if ((ballot->voters & bit) != 0) fail(ErrorCode::System, "rank {} voted twice", voter);
    merge(*ballot, bit, vote);
  } else {
    if (spare_.empty()) spare_.push_back(&ballots_.emplace_back());
    ballot = spare_.back();
    spare_.pop_back();
    ballot->merged = std::move(vote);
    ballot->voters = bit;
    open_.insert(ballot);
  }
  if ((needed & ~ballot->voters) != 0) return false;
  close(ballot, vote);
  return true;
}

std::vector<Vote> Tally::join(int rank) {
  joined_[rank] = true;
  ++joined_count_;
  needed_.clear();
  std::vector<Vote> complete;
  for (Ballot& ballot : ballots_) {
    if (ballot.voters != 0 && (needed_for(ballot.merged.key) & ~ballot.voters) == 0) {
      close(&ballot, complete.emplace_back());
    }
  }
  return complete;
}

void Tally::forget_joins() {
  joined_.assign(joined_.size(), false);
  joined_count_ = 0;
  needed_.clear();
}

Tally::Voters Tally::needed_for(std::string_view key) {
  const std::string_view scope = scope_of(key);
  if (scope.empty() && (joined_count_ == 0 || key.starts_with(kServedPrefix))) return everyone_;
  if (const auto found = needed_.find(scope); found != needed_.end()) return found->second;
  Voters needed = 0;
  for (const int member : members_of(scope, tree_.size())) {
    if (!joined_[member]) needed |= voter_of_[member];
  }
  if (needed_.size() == kMaxCachedScopes) needed_.clear();
  needed_.emplace(scope, needed);
  return needed;
}

std::vector<int> Tally::members_behind(Voters voters, std::string_view key) const {
  std::vector<int> members = members_of(scope_of(key), tree_.size());
  std::erase_if(members, [&](int member) { return (voter_of_[member] & voters) == 0; });
  return members;
}

void Tally::merge(Ballot& ballot, Voters voter, Vote& vote) const {
  Vote& merged = ballot.merged;
  // Ranks are listed only once they disagree, so an ordinary vote does not grow with the job.
  if (!merged.factions.empty() || !vote.factions.empty() || merged.signature != vote.signature) {
    for (const auto& [side, voters] : {std::pair{&merged, ballot.voters}, {&vote, voter}}) {
      if (!side->factions.empty()) continue;
      std::vector<int> ranks = members_behind(voters, vote.key);
      for (const int absent : side->absent) std::erase(ranks, absent);
      side->factions.push_back({side->signature, std::move(ranks)});
    }
    move_to_end(vote.factions, merged.factions);
  }
  merged.in_arena &= vote.in_arena;
  merged.last = std::max(merged.last, vote.last);
  move_to_end(vote.extents, merged.extents);
  move_to_end(vote.absent, merged.absent);
  ballot.voters |= voter;
}

void Tally::close(Ballot* ballot, Vote& vote) {
  open_.erase(ballot);
  vote = std::move(ballot->merged);
  if (joined_count_ > 0) {
    std::vector<int> absent = members_behind(~ballot->voters, vote.key);
    move_to_end(absent, vote.absent);
  }
  ballot->voters = 0;
  spare_.push_back(ballot);
}

}  // namespace roundel::detail
