#include "protocol/negotiator.hpp"

#include <algorithm>
#include <utility>

#include "protocol/keys.hpp"
#include "protocol/wire.hpp"

namespace roundel::detail {

Negotiator::Negotiator(const Tree& tree, int rank, std::size_t fusion_threshold)
    : tree_(tree),
      rank_(rank),
      tally_(tree, rank),
      sequencer_(fusion_threshold),
      open_children_(tree.children(rank)) {}

void Negotiator::close(Closure closure) {
  // This rank will not be there to pass the root's answer on.
  if (closure.abrupt && !is_root()) append(downward_, Decision(closure));
  pass_up(std::move(closure));
}

void Negotiator::tell_root(Note note) {
  if (is_root()) {
    notes_.push_back(std::move(note));
  } else if (!finished_) {
    append(upward_, Report(std::move(note)));
  }
}

bool Negotiator::decree(Decision decision) {
  if (!leaving_) sequencer_.add(std::move(decision));
  return !leaving_;
}

void Negotiator::receive(int peer, std::string_view message) {
  if (peer == tree_.parent(rank_)) {
    if (!tree_.children(rank_).empty()) downward_.append(message);
    while (!message.empty()) record(take_decision(message));
    return;
  }
  while (!message.empty()) {
    Report report = take_report(message);
    if (auto* vote = std::get_if<Vote>(&report)) {
      count(peer, *vote);
    } else if (const auto* joined = std::get_if<Joined>(&report)) {
      count_join(joined->arrival);
    } else if (auto* closure = std::get_if<Closure>(&report)) {
      pass_up(std::move(*closure));
    } else if (auto* note = std::get_if<Note>(&report)) {
      tell_root(std::move(*note));
    } else {
      std::erase(open_children_, peer);
    }
  }
}

bool Negotiator::speaks_to(int peer) const {
  return peer == tree_.parent(rank_) ? !finished_ : !closure_;
}

bool Negotiator::listens_to(int peer) const {
  if (peer == tree_.parent(rank_)) return !closure_;
  return std::find(open_children_.begin(), open_children_.end(), peer) != open_children_.end();
}

void Negotiator::count(int voter, Vote& vote) {
  if (!leaving_ && tally_.add(voter, vote)) pass_up(std::move(vote));
}

// The votes go first: once the parent knows of the join, it may stop waiting for this subtree.
void Negotiator::count_join(Arrival arrival) {
  if (leaving_) return;
  for (Vote& vote : tally_.join(arrival.rank)) pass_up(std::move(vote));
  if (!is_root()) return append(upward_, Report(Joined{arrival}));
  last_join_ = tally_.joined_count() == 1 ? arrival : std::max(last_join_, arrival);
  if (tally_.joined_count() < tree_.size()) return;
  sequencer_.add(Batch{.entries = {{std::string(kJoinKey), last_join_}}});
}

void Negotiator::pass_up(Vote&& vote) {
  if (is_root()) {
    sequencer_.add(std::move(vote));
  } else {
    append(upward_, vote);
  }
}

void Negotiator::pass_up(Closure closure) {
  // A failure still counts after an orderly shutdown, whose earlier batches it may hold up.
  if (closure.abrupt ? std::exchange(failing_, true) : leaving_) return;
  leaving_ = true;
  if (is_root()) {
    sequencer_.add(std::move(closure));
  } else {
    append(upward_, Report(std::move(closure)));
  }
}

void Negotiator::conclude() {
  for (Decision& decision : sequencer_.decisions()) {
    if (tree_.size() > 1) append(downward_, decision);
    record(std::move(decision));
  }
  sequencer_.clear();
  if (finished_ || !closure_ || !log_.empty() || !open_children_.empty()) return;
  finished_ = true;
  if (!is_root()) append(upward_, Report(Farewell{}));
}

void Negotiator::record(Decision decision) {
  if (const auto* batch = std::get_if<Batch>(&decision)) {
    ++verdicts_;
    if (batch->entries.front().key == kJoinKey) tally_.forget_joins();
  } else if (std::holds_alternative<Rejection>(decision)) {
    ++verdicts_;
  } else if (const auto* closure = std::get_if<Closure>(&decision)) {
    if (!closure_ || !closure_->abrupt) closure_ = *closure;
    leaving_ = true;
  }
  log_.push_back(std::move(decision));
}

}  // namespace roundel::detail
