#include "protocol/negotiator.hpp"

#include <utility>

#include "protocol/wire.hpp"

namespace roundel::detail {

Negotiator::Negotiator(const Tree& tree, int rank, std::size_t fusion_threshold)
    : tree_(tree),
      rank_(rank),
      tally_(tree, rank),
      sequencer_(fusion_threshold),
      open_children_(tree.children(rank).size()) {}

void Negotiator::fail(const std::string& cause) {
  const Closure closure{rank_, cause};
  // This rank will not be there to pass the root's answer on.
  if (!is_root()) append(downward_, closure);
  pass_up(closure);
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
    } else if (auto* closure = std::get_if<Closure>(&report)) {
      pass_up(std::move(*closure));
    } else {
      --open_children_;
    }
  }
}

void Negotiator::count(int voter, Vote& vote) {
  if (leaving_ || !tally_.add(voter, vote)) return;
  if (is_root()) {
    sequencer_.add(std::move(vote));
  } else {
    append(upward_, vote);
  }
}

void Negotiator::pass_up(Closure closure) {
  // A failure still counts after an orderly shutdown, whose earlier batches it may hold up.
  const bool is_failure = !closure.failure.empty();
  if (is_failure ? std::exchange(failing_, true) : leaving_) return;
  leaving_ = true;
  if (is_root()) {
    sequencer_.add(std::move(closure));
  } else {
    append(upward_, closure);
  }
}

void Negotiator::publish_decisions() {
  for (Decision& decision : sequencer_.decisions()) {
    if (tree_.size() > 1) append(downward_, decision);
    record(std::move(decision));
  }
  sequencer_.clear();
}

void Negotiator::record(Decision decision) {
  if (const auto* closure = std::get_if<Closure>(&decision)) {
    if (!is_root() && !closure_) append(upward_, Farewell{});
    closure_ = *closure;
    leaving_ = true;
  }
  log_.push_back(std::move(decision));
}

}  // namespace roundel::detail
