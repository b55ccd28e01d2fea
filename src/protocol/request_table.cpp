#include "protocol/request_table.hpp"

#include <algorithm>

#include "protocol/keys.hpp"
#include "util/fail.hpp"
#include "util/names.hpp"

namespace roundel::detail {
namespace {

static_assert(2 * Tree::kFanOut + 1 < 32, "a SenderMask has one bit for each sender");

constexpr std::size_t kMaxCachedScopes = 4096;

template <class T>
void move_to_end(std::vector<T>& from, std::vector<T>& to) {
  std::move(from.begin(), from.end(), std::back_inserter(to));
}

}  // namespace

RequestTable::RequestTable(const Tree& tree, int rank)
    : tree_(tree),
      sender_of_(tree.size()),
      joined_(tree.size()),
      exited_(tree.size()),
      everyone_((2U << tree.children(rank).size()) - 1) {
  SenderMask bit = sender_of_[rank] = 1;
  for (const int child : tree.children(rank)) {
    bit <<= 1;
    for (const int below : tree.subtree(child)) sender_of_[below] = bit;
  }
}

bool RequestTable::add(int sender, ReadyRequest& request) {
  const SenderMask bit = sender_of_[sender];
  const SenderMask needed = needed_for(request.key);
  if (bit == needed && joined_count_ == 0) return true;

  PendingRequest* pending = nullptr;
  if (const auto found = open_.find(std::string_view(request.key)); found != open_.end()) {
    pending = *found;
    if ((pending->senders & bit) != 0)
      fail(ErrorCode::System, "rank {} sent one request twice", sender);
    merge(*pending, bit, request);
  } else {
    if (spare_.empty()) spare_.push_back(&pool_.emplace_back());
    pending = spare_.back();
    spare_.pop_back();
    pending->merged = std::move(request);
    pending->senders = bit;
    open_.insert(pending);
  }
  if ((needed & ~pending->senders) != 0) return false;
  close(pending, request);
  return true;
}

std::vector<ReadyRequest> RequestTable::join(const Joined& joined) {
  joined_[joined.arrival.rank] = true;
  exited_[joined.arrival.rank] = joined.has_exited;
  ++joined_count_;
  needed_.clear();
  std::vector<ReadyRequest> complete;
  for (PendingRequest& pending : pool_) {
    if (pending.senders != 0 && (needed_for(pending.merged.key) & ~pending.senders) == 0) {
      close(&pending, complete.emplace_back());
    }
  }
  return complete;
}

void RequestTable::forget_joins() {
  joined_.assign(joined_.size(), false);
  joined_count_ = 0;
  needed_.clear();
}

RequestTable::SenderMask RequestTable::needed_for(std::string_view key) {
  const std::string_view scope = scope_of(key);
  if (scope.empty() && joined_count_ == 0) return everyone_;
  SenderMask needed = 0;
  if (joined_count_ > 0 &&
      (key.starts_with(kServedPrefix) || name_of(key).starts_with(kMessagePrefix))) {
    for (const int member : members_of(scope, tree_.size())) {
      if (!exited_[member]) needed |= sender_of_[member];
    }
    return needed;
  }
  if (const auto found = needed_.find(scope); found != needed_.end()) return found->second;
  for (const int member : members_of(scope, tree_.size())) {
    if (!joined_[member]) needed |= sender_of_[member];
  }
  if (needed_.size() == kMaxCachedScopes) needed_.clear();
  needed_.emplace(scope, needed);
  return needed;
}

std::vector<int> RequestTable::members_behind(SenderMask senders, std::string_view key) const {
  std::vector<int> members = members_of(scope_of(key), tree_.size());
  std::erase_if(members, [&](int member) { return (sender_of_[member] & senders) == 0; });
  return members;
}

void RequestTable::merge(PendingRequest& pending, SenderMask sender, ReadyRequest& request) const {
  ReadyRequest& merged = pending.merged;
  // Ranks are listed only once they disagree, so an ordinary ready request does not grow with the
  // job.
  if (!merged.mismatch_groups.empty() || !request.mismatch_groups.empty() ||
      merged.signature != request.signature) {
    for (const auto& [side, senders] : {std::pair{&merged, pending.senders}, {&request, sender}}) {
      if (!side->mismatch_groups.empty()) continue;
      std::vector<int> ranks = members_behind(senders, request.key);
      for (const int absent : side->absent) std::erase(ranks, absent);
      side->mismatch_groups.push_back({side->signature, std::move(ranks)});
    }
    move_to_end(request.mismatch_groups, merged.mismatch_groups);
  }
  merged.in_arena &= request.in_arena;
  merged.last = std::max(merged.last, request.last);
  move_to_end(request.extents, merged.extents);
  move_to_end(request.absent, merged.absent);
  move_to_end(request.exited, merged.exited);
  pending.senders |= sender;
}

void RequestTable::close(PendingRequest* pending, ReadyRequest& request) {
  open_.erase(pending);
  request = std::move(pending->merged);
  if (joined_count_ > 0) {
    std::vector<int> absent = members_behind(~pending->senders, request.key);
    for (const int member : absent) {
      if (exited_[member]) request.exited.push_back(member);
    }
    move_to_end(absent, request.absent);
  }
  pending->senders = 0;
  spare_.push_back(pending);
}

}  // namespace roundel::detail
