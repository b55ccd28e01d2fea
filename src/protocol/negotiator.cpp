#include "protocol/negotiator.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"
#include "protocol/wire.hpp"

namespace roundel::detail {

Negotiator::Negotiator(const Tree& tree, int rank, std::size_t fusion_threshold)
    : tree_(tree),
      rank_(rank),
      request_table_(tree, rank),
      sequencer_(fusion_threshold),
      open_children_(tree.children(rank)) {}

void Negotiator::close(Shutdown shutdown) {
  // This rank is about to stop, so it cannot wait to forward rank 0's decision to its children.
  if (shutdown.abrupt && !is_root()) append(downward_, Decision(shutdown));
  pass_up(std::move(shutdown));
}

void Negotiator::send_to_root(RootMessage root_message) {
  if (is_root()) {
    root_messages_.push_back(std::move(root_message));
  } else if (!finished_) {
    append(upward_, Report(std::move(root_message)));
  }
}

bool Negotiator::append_decision(Decision decision) {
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
    if (auto* request = std::get_if<ReadyRequest>(&report)) {
      count(peer, *request);
    } else if (const auto* joined = std::get_if<Joined>(&report)) {
      count_join(*joined);
    } else if (auto* shutdown = std::get_if<Shutdown>(&report)) {
      pass_up(std::move(*shutdown));
    } else if (auto* root_message = std::get_if<RootMessage>(&report)) {
      send_to_root(std::move(*root_message));
    } else {
      std::erase(open_children_, peer);
    }
  }
}

bool Negotiator::sends_to(int peer) const {
  return peer == tree_.parent(rank_) ? !finished_ : !shutdown_;
}

bool Negotiator::receives_from(int peer) const {
  if (peer == tree_.parent(rank_)) return !shutdown_;
  return std::find(open_children_.begin(), open_children_.end(), peer) != open_children_.end();
}

void Negotiator::count(int sender, ReadyRequest& request) {
  if (!leaving_ && request_table_.add(sender, request)) pass_up(std::move(request));
}

// Send the requests first: once the parent knows of the join, it may stop waiting for this subtree.
void Negotiator::count_join(Joined joined) {
  if (leaving_) return;
  for (ReadyRequest& request : request_table_.join(joined)) pass_up(std::move(request));
  if (!is_root()) return append(upward_, Report(joined));
  const Arrival arrival = joined.arrival;
  if (joined.has_exited && exited_count_++ == 0) first_exited_ = arrival.rank;
  last_join_ = request_table_.joined_count() == 1 ? arrival : std::max(last_join_, arrival);
  if (request_table_.joined_count() < tree_.size()) return;
  if (exited_count_ == 0)
    return sequencer_.add(Batch{.entries = {{std::string(kJoinKey), last_join_}}});
  pass_up(Shutdown{.cause = fmt::format("rank {} has exited", first_exited_),
                   .origin_rank = exited_count_ == tree_.size() ? -1 : first_exited_});
}

void Negotiator::pass_up(ReadyRequest&& request) {
  if (!is_root()) return append(upward_, request);
  std::sort(request.absent.begin(), request.absent.end());
  if (request.exited.empty()) return sequencer_.add(std::move(request));
  const int rank = std::ranges::min(request.exited);
  const std::string message =
      fmt::format("{} cannot complete: rank {} has exited",
                  describe_operation(request.signature.action.collective, request.key), rank);
  sequencer_.add(Rejection{request.key, message, request.absent, rank});
}

void Negotiator::pass_up(Shutdown shutdown) {
  // A failure is still reported after an orderly shutdown, since it may block the batches before
  // that shutdown.
  if (shutdown.abrupt ? std::exchange(failing_, true) : leaving_) return;
  leaving_ = true;
  if (is_root()) {
    sequencer_.add(std::move(shutdown));
  } else {
    append(upward_, Report(std::move(shutdown)));
  }
}

void Negotiator::conclude() {
  for (Decision& decision : sequencer_.decisions()) {
    if (tree_.size() > 1) append(downward_, decision);
    record(std::move(decision));
  }
  sequencer_.clear();
  if (finished_ || !shutdown_ || !log_.empty() || !open_children_.empty()) return;
  finished_ = true;
  if (!is_root()) append(upward_, Report(ShutdownAck{}));
}

void Negotiator::record(Decision decision) {
  if (const auto* batch = std::get_if<Batch>(&decision)) {
    ++decided_count_;
    if (batch->entries.front().key == kJoinKey) request_table_.forget_joins();
  } else if (std::holds_alternative<Rejection>(decision)) {
    ++decided_count_;
  } else if (const auto* shutdown = std::get_if<Shutdown>(&decision)) {
    if (!shutdown_ || !shutdown_->abrupt) shutdown_ = *shutdown;
    leaving_ = true;
  }
  log_.push_back(std::move(decision));
}

}  // namespace roundel::detail
