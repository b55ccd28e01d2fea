#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <boost/unordered/unordered_flat_map.hpp>

#include "engine/operation.hpp"

namespace roundel::detail {

/// The operations in flight on this rank, by name. It is where the submitting threads meet the one
/// that drives, and it sees to it that each operation ends exactly once.
class Registry {
 public:
  /// Any thread. Throws if the name is taken or the registry is closed.
  void add(const OperationPtr& operation);

  /// Any thread. A load that pairs with the store in add(); see Doorbell.
  [[nodiscard]] bool has_fresh() const { return has_fresh_; }
  [[nodiscard]] bool empty() const { return in_flight_count_ == 0; }

  // The rest is for the thread that drives. The pointers are valid until their operations end.

  /// Replaces the contents of `fresh` by the operations that have not been voted for.
  void take_fresh(std::vector<Operation*>& fresh);
  void find(std::span<const Batch::Entry> entries, std::vector<Operation*>& found);
  void end(std::span<Operation* const> operations);
  void reject(std::string_view name, const Error& error);
  /// Fails all operations, and all later calls of add(), with this cause.
  void close(ErrorCode code, const std::string& cause);

 private:
  Operation& named(std::string_view name);
  void push_fresh(Operation* operation);

  std::mutex mutex_;
  /// Each key views its operation's name.
  boost::unordered_flat_map<std::string_view, OperationPtr, std::hash<std::string_view>> in_flight_;
  std::vector<Operation*> fresh_;
  std::uint64_t unnamed_count_ = 0;
  std::optional<Error> closed_;
  std::atomic<bool> has_fresh_{false};
  std::atomic<std::size_t> in_flight_count_{0};
  /// Used outside the lock, by the driving thread.
  std::vector<OperationPtr> ending_;
};

}  // namespace roundel::detail
