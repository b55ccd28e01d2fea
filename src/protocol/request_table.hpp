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

/// Merges a rank's own ready requests with those of its children. It holds only what is still undecided.
///
/// A *sender* is this rank or one of its children, and stands for the members of the ready request's process
/// set below it. It is not waited for if it has none, or if they have all joined.
class RequestTable {
 public:
  RequestTable(const Tree& tree, int rank);

  /// When this ready request was the last one missing, returns true and leaves the merged ready request in `request`.
  bool add(int sender, ReadyRequest& request);
  /// For a rank of the subtree. Gives the ready requests that were waiting for it alone.
  std::vector<ReadyRequest> join(int rank);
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
  /// By rank; 0 outside the subtree.
  std::vector<SenderMask> sender_of_;
  std::vector<bool> joined_;
  int joined_count_ = 0;
  SenderMask everyone_;
  /// A cache, by scope.
  std::map<std::string, SenderMask, std::less<>> needed_;
  boost::unordered_flat_set<PendingRequest*, ByKey, ByKey> open_;
  // Ballots are reused, since a step of training opens and closes thousands.
  std::deque<PendingRequest> pool_;
  std::vector<PendingRequest*> spare_;
};

}  // namespace roundel::detail
