#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/messages.hpp"
#include "protocol/request_table.hpp"
#include "protocol/sequencer.hpp"
#include "protocol/tree.hpp"

namespace roundel::detail {

/// One rank's part in the protocol: a state machine with no I/O, thread or clock. It needs only
/// that the messages between two ranks arrive in order.
class Negotiator {
 public:
  Negotiator(const Tree& tree, int rank, std::size_t fusion_threshold);

  /// Announces that this rank has submitted an operation. The key may be used again only after its
  /// decision has been taken from the log.
  void mark_ready(ReadyRequest request) { count(rank_, request); }
  /// The rank must not call mark_ready() again until it has taken the batch of kJoinKey from the
  /// log.
  void join(Time time) { count_join({{time, rank_}}); }
  /// The rank must never call mark_ready() again. The job ends once all have exited or joined.
  void exit(Time time) { count_join({{time, rank_}, true}); }
  /// Asks to end the job's engines. If that is abrupt, this rank does nothing after flush().
  void close(Shutdown shutdown);
  void send_to_root(RootMessage root_message);
  /// On rank 0, appends a decision to the log. Returns false if the job is ending.
  bool append_decision(Decision decision);
  void receive(int peer, std::string_view message);

  /// Calls `send(peer, message)` for each outgoing message. On rank 0, the operations that became
  /// ready between two calls can be fused. Call it again once the log is empty.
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
  /// On rank 0, the messages that it has yet to handle.
  std::deque<RootMessage>& root_messages() { return root_messages_; }
  /// How many batches and rejections the log has had.
  [[nodiscard]] std::uint64_t decided_count() const { return decided_count_; }
  /// Set as soon as the last decision is known, which may be before it is taken from the log.
  [[nodiscard]] const std::optional<Shutdown>& shutdown() const { return shutdown_; }
  /// Whether this rank has asked for the job's end, or has learnt of it.
  [[nodiscard]] bool leaving() const { return leaving_; }
  // Whether the last message to or from a neighbour is still to come.
  [[nodiscard]] bool sends_to(int peer) const;
  [[nodiscard]] bool receives_from(int peer) const;
  /// Whether this rank has taken the whole log, and has nothing more to send or receive.
  [[nodiscard]] bool finished() const { return finished_; }
  [[nodiscard]] std::size_t pending_count() const { return request_table_.open_count(); }

 private:
  [[nodiscard]] bool is_root() const { return rank_ == 0; }
  void count(int sender, ReadyRequest& request);
  void count_join(Joined joined);
  void pass_up(ReadyRequest&& request);
  void pass_up(Shutdown shutdown);
  void conclude();
  void record(Decision decision);

  const Tree& tree_;
  int rank_;
  RequestTable request_table_;
  Sequencer sequencer_;
  std::string upward_;
  std::string downward_;
  std::deque<Decision> log_;
  std::deque<RootMessage> root_messages_;
  std::uint64_t decided_count_ = 0;
  Arrival last_join_;
  int exited_count_ = 0;
  int first_exited_ = -1;
  std::optional<Shutdown> shutdown_;
  bool leaving_ = false;
  bool failing_ = false;
  bool finished_ = false;
  /// The children whose ShutdownAck has not arrived.
  std::vector<int> open_children_;
};

}  // namespace roundel::detail
