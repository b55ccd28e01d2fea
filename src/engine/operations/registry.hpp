#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <boost/unordered/unordered_flat_map.hpp>

#include "engine/operations/operation.hpp"
#include "util/spin_lock.hpp"

namespace roundel::detail {

/// The operations in flight on this rank, by key. Submitting threads hand operations to the thread
/// that runs Progress through it. It ensures that each operation ends exactly once.
class Registry {
 public:
  /// Any thread. Throws if the name is taken, the rank has joined or the registry is closed.
  void add(const OperationPtr& operation);

  /// Any thread. A load that pairs with the store in add(); see Notifier.
  [[nodiscard]] bool has_fresh() const { return has_fresh_; }
  [[nodiscard]] std::size_t size() const { return in_flight_count_; }
  [[nodiscard]] bool empty() const { return size() == 0; }

  // Only the thread that runs Progress may call the rest. The pointers are valid until their
  // operations end.

  /// Replaces the contents of `fresh` with the operations that have not been announced yet.
  void take_fresh(std::vector<Operation*>& fresh);
  void find(std::span<const Batch::Entry> entries, std::vector<Operation*>& found);
  Operation& find(std::string_view key);
  bool holds(std::string_view key);
  void for_each(auto&& visit) {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, operation] : by_key()) visit(*operation);
  }
  void end(std::span<Operation* const> operations);
  /// Fails all operations, and all later calls of add(), with this cause. `origin_rank` is the
  /// launcher's number for the rank that caused it, or negative.
  void close(ErrorCode code, const std::string& cause, int origin_rank);

 private:
  /// Each map key is a view of its operation's `key`.
  using Map =
      boost::unordered_flat_map<std::string_view, OperationPtr, std::hash<std::string_view>>;

  Map& by_key();
  void count();
  Error abort_error(const Operation& operation);
  void make_key(Operation& operation);
  Operation& under(std::string_view key);
  void remove(Operation& operation);
  void push_fresh(Operation* operation);

  SpinLock mutex_;
  Map in_flight_;
  /// The only operation in flight, if there is just one. It moves to `in_flight_` when a lookup
  /// needs it.
  OperationPtr sole_;
  std::vector<Operation*> fresh_;
  /// How many unnamed operations have been submitted, by scope.
  std::map<std::string, std::uint64_t> unnamed_counts_;
  /// The same for the scope of all ranks.
  std::uint64_t unnamed_count_ = 0;
  std::size_t successors_ = 0;
  /// A join is not announced while successors are queued, since a joined rank must send no more
  /// requests.
  Operation* join_ = nullptr;
  std::optional<Error> closed_;
  /// The rank to report to the launcher when an operation first fails because of it, or -1.
  int unreported_origin_rank_ = -1;
  std::atomic<bool> has_fresh_{false};
  std::atomic<std::size_t> in_flight_count_{0};
  /// Used outside the lock, by the driving thread.
  std::vector<OperationPtr> ending_;
};

}  // namespace roundel::detail
