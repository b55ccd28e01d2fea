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

/// Merges a rank's own ReadyRequests with those of its children. It holds only undecided
/// operations.
///
/// A *sender* is this rank or one of its children. It stands for the members of the process set in
/// its subtree. The table does not wait for a sender that has no such members, or whose members
/// have all joined.
class RequestTable {
 public:
  RequestTable(const Tree& tree, int rank);

  /// If this was the last missing request, returns true and stores the merged request in `request`.
  bool add(int sender, ReadyRequest& request);
  /// Records that a rank of the subtree has joined. Returns the requests that were waiting only for
  /// it.
  std::vector<ReadyRequest> join(const Joined& joined);
  void forget_joins();

  [[nodiscard]] int joined_count() const { return joined_count_; }
  [[nodiscard]] std::size_t open_count() const { return open_.size(); }

 private:
  /// Bit 0 is this rank; bit i + 1 is its i-th child.
  using SenderMask = std::uint32_t;

  struct PendingRequest {
    ReadyRequest merged;
    SenderMask senders = 0;
  };

  struct ByKey {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    static std::string_view key(std::string_view text) { return text; }
    static std::string_view key(const PendingRequest* pending) { return pending->merged.key; }
    std::size_t operator()(const auto& value) const {
      return std::hash<std::string_view>{}(key(value));
    }
    bool operator()(const auto& left, const auto& right) const { return key(left) == key(right); }
  };

  SenderMask needed_for(std::string_view key);
  [[nodiscard]] std::vector<int> members_behind(SenderMask senders, std::string_view key) const;
  void merge(PendingRequest& pending, SenderMask sender, ReadyRequest& request) const;
  void close(PendingRequest* pending, ReadyRequest& request);

  const Tree& tree_;
  /// Each rank's sender bit, or 0 outside the subtree.
  std::vector<SenderMask> sender_of_;
  std::vector<bool> joined_;
  /// Ranks that have exited also count as joined.
  std::vector<bool> exited_;
  int joined_count_ = 0;
  SenderMask everyone_;
  /// A cache of the senders that each scope waits for.
  std::map<std::string, SenderMask, std::less<>> needed_;
  boost::unordered_flat_set<PendingRequest*, ByKey, ByKey> open_;
  // Entries are reused, since a training step opens and closes thousands.
  std::deque<PendingRequest> pool_;
  std::vector<PendingRequest*> spare_;
};

}  // namespace roundel::detail
