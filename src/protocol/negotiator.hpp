#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/messages.hpp"
#include "protocol/sequencer.hpp"
#include "protocol/request_table.hpp"
#include "protocol/tree.hpp"

namespace roundel::detail {

/// One rank's part in the protocol: a state machine with no I/O, thread or clock. It needs only
/// that the messages between two ranks arrive in order.
class Negotiator {
 public:
  Negotiator(const Tree& tree, int rank, std::size_t fusion_threshold);

  /// A rank votes for a key again only after it has taken that key's decision.
  void vote(Vote vote) { count(rank_, vote); }
  /// The rank must not vote again before it has taken the batch of kJoinKey.
  void join(Time time) { count_join({time, rank_}); }
  /// Asks to end the job's engines. If that is abrupt, this rank does nothing after flush().
  void close(Closure closure);
  void tell_root(Note note);
  /// On rank 0, adds to the log. Returns false if the job is ending.
  bool decree(Decision decision);
  void receive(int peer, std::string_view message);

  /// Calls `send(peer, message)` for all that is to be said. On rank 0, the operations that became
  /// ready between two calls are the ones that can fuse. Call it again once the log is empty.
  void flush(auto&& send) {
    conclude();
    if (!upward_.empty()) send(tree_.parent(rank_), std::string_view(upward_));
    if (!downward_.empty()) {
      for (const int child : tree_.children(rank_)) send(child, std::string_view(downward_));
    }
    upward_.clear();
    downward_.clear();
  }

  /// The decisions that this rank has yet to take, oldest first.
  std::deque<Decision>& log() { return log_; }
  /// On rank 0, the notes that it has yet to take.
  std::deque<Note>& notes() { return notes_; }
  /// How many batches and rejections the log has had.
  [[nodiscard]] std::uint64_t verdicts() const { return verdicts_; }
  /// Set as soon as the last decision is known, which may be before it is taken from the log.
  [[nodiscard]] const std::optional<Closure>& closure() const { return closure_; }
  // Whether the last message to or from a neighbour is still to come.
  [[nodiscard]] bool speaks_to(int peer) const;
  [[nodiscard]] bool listens_to(int peer) const;
  /// Whether this rank has taken the whole log, and has nothing more to say or hear.
  [[nodiscard]] bool finished() const { return finished_; }
  [[nodiscard]] std::size_t open_ballots() const { return tally_.open_count(); }

 private:
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  void count(int voter, Vote& vote);
  void count_join(Arrival arrival);
  void pass_up(Vote&& vote);
  void pass_up(Closure closure);
  void conclude();
  void record(Decision decision);

  const Tree& tree_;
  int rank_;
  Tally tally_;
  Sequencer sequencer_;
  std::string upward_;
  std::string downward_;
  std::deque<Decision> log_;
  std::deque<Note> notes_;
  std::uint64_t verdicts_ = 0;
  Arrival last_join_;
  std::optional<Closure> closure_;
  bool leaving_ = false;
  bool failing_ = false;
  bool finished_ = false;
  /// Those that have not said farewell.
  std::vector<int> open_children_;
};

}  // namespace roundel::detail
