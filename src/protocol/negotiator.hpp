#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "protocol/messages.hpp"
#include "protocol/sequencer.hpp"
#include "protocol/tally.hpp"
#include "protocol/tree.hpp"

namespace roundel::detail {

/// One rank's part in the protocol: a state machine with no I/O, thread or clock. It needs only
/// that the messages between two ranks arrive in order.
class Negotiator {
 public:
  Negotiator(const Tree& tree, int rank, std::size_t fusion_threshold);

  /// A rank votes for a name again only after it has taken that name's decision.
  void vote(Vote vote) { count(rank_, vote); }
  /// Asks to end the job's engines in order.
  void leave() { pass_up(Closure{rank_, ""}); }
  /// Tells all ranks that this one does nothing more after the next flush().
  void fail(const std::string& cause);
  void receive(int peer, std::string_view message);

  /// Calls `send(peer, message)` for all that is to be said. On rank 0, the operations that became
  /// ready between two calls are the ones that can fuse.
  void flush(auto&& send) {
    if (is_root()) publish_decisions();
    if (!upward_.empty()) send(tree_.parent(rank_), std::string_view(upward_));
    if (!downward_.empty()) {
      for (const int child : tree_.children(rank_)) send(child, std::string_view(downward_));
    }
    upward_.clear();
    downward_.clear();
  }

  /// The decisions that this rank has yet to take, oldest first.
  std::deque<Decision>& log() { return log_; }
  /// Set as soon as the last decision is known, which may be before it is taken from the log.
  [[nodiscard]] const std::optional<Closure>& closure() const { return closure_; }
  /// Whether no further message will arrive.
  [[nodiscard]] bool finished() const { return closure_ && open_children_ == 0; }
  [[nodiscard]] std::size_t open_ballots() const { return tally_.open_count(); }

 private:
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  void count(int voter, Vote& vote);
  void pass_up(Closure closure);
  void publish_decisions();
  void record(Decision decision);

  const Tree& tree_;
  int rank_;
  Tally tally_;
  Sequencer sequencer_;
  std::string upward_;
  std::string downward_;
  std::deque<Decision> log_;
  std::optional<Closure> closure_;
  bool leaving_ = false;
  bool failing_ = false;
  std::size_t open_children_;
};

}  // namespace roundel::detail
