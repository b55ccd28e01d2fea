#include "engine/operations/registry.hpp"

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"
#include "status/status_event.hpp"
#include "util/fail.hpp"
#include "util/names.hpp"

namespace roundel::detail {
namespace {

std::string describe(const Operation& operation) {
  return describe_operation(operation.action().collective, operation.key);
}

// Horovod has a separate namespace for each kind of collective, so scripts may use one name for two
// kinds at once. Here they run one after the other, so that ranks that disagree on the kind still
// get an error.
void queue_behind(Operation* earlier, const OperationPtr& operation) {
  for (;; earlier = earlier->successor.get()) {
    if (earlier->action().collective == operation->action().collective) {
      fail(ErrorCode::DuplicateName,
           "{} is already in flight: wait for it to end, or choose another name",
           describe(*operation));
    }
    if (!earlier->successor) break;
  }
  earlier->successor = operation;
}

}  // namespace

void Registry::add(const OperationPtr& operation) {
  const std::lock_guard lock(mutex_);
  if (closed_) throw abort_error(*operation);
  if (join_ != nullptr && join_->action().collective == Collective::Exit)
    refuse("{}: this rank is exiting", describe(*operation));
  const bool is_served = !operation->members && operation->key.starts_with(kServedPrefix);
  if (join_ != nullptr && !is_served) {
    refuse("{}: this rank has joined, and can submit nothing until all have", describe(*operation));
  }
  make_key(*operation);
  operation->submitted = steady_time();
  if (!sole_ && in_flight_.empty()) {
    sole_ = operation;
  } else if (const auto [entry, is_new] = by_key().try_emplace(operation->key, operation);
             !is_new) {
    queue_behind(entry->second.get(), operation);
    ++successors_;
    return;
  }
  count();
  if (operation->key == kJoinKey) join_ = operation.get();
  if (join_ != operation.get() || successors_ == 0) push_fresh(operation.get());
}

Registry::Map& Registry::by_key() {
  if (const OperationPtr operation = std::move(sole_))
    in_flight_.emplace(std::string_view(operation->key), operation);
  return in_flight_;
}

void Registry::count() {
  in_flight_count_.store(sole_ ? 1 : in_flight_.size(), std::memory_order_relaxed);
}

Error Registry::abort_error(const Operation& operation) {
  if (unreported_origin_rank_ >= 0) {
    report_status(EventType::PeerFailed, std::exchange(unreported_origin_rank_, -1));
  }
  return {closed_->code(),
          fmt::format("{} cannot complete: {}", describe(operation), closed_->what())};
}

void Registry::make_key(Operation& operation) {
  if (operation.key.empty()) {
    operation.key = serial_name(operation.members ? unnamed_counts_[operation.members->scope]++
                                                  : unnamed_count_++);
  }
  if (operation.members) operation.key.insert(0, operation.members->scope);
}

void Registry::push_fresh(Operation* operation) {
  fresh_.push_back(operation);
  if (fresh_.size() == 1) has_fresh_ = true;
}

void Registry::take_fresh(std::vector<Operation*>& fresh) {
  fresh.clear();
  const std::lock_guard lock(mutex_);
  fresh.swap(fresh_);
  has_fresh_.store(false, std::memory_order_relaxed);
}

Operation& Registry::under(std::string_view key) {
  if (sole_ && sole_->key == key) return *sole_;
  const auto entry = in_flight_.find(key);
  if (entry == in_flight_.end()) fail(ErrorCode::System, "a decision names no operation in flight");
  return *entry->second;
}

void Registry::find(std::span<const Batch::Entry> entries, std::vector<Operation*>& found) {
  found.clear();
  const std::lock_guard lock(mutex_);
  for (const Batch::Entry& entry : entries) found.push_back(&under(entry.key));
}

Operation& Registry::find(std::string_view key) {
  const std::lock_guard lock(mutex_);
  return under(key);
}

bool Registry::holds(std::string_view key) {
  const std::lock_guard lock(mutex_);
  return by_key().contains(key);
}

void Registry::end(std::span<Operation* const> operations) {
  {
    const std::lock_guard lock(mutex_);
    for (Operation* operation : operations) remove(*operation);
    count();
  }
  // Free the names before any thread can see that the operations ended. The tensors' owners are
  // released outside the lock.
  for (const OperationPtr& operation : ending_) {
    for (Operation::Input& input : operation->inputs) input.owner.reset();
    operation->ended.store(true, std::memory_order_release);
  }
  ending_.clear();
}

void Registry::remove(Operation& operation) {
  if (sole_) {
    ending_.push_back(std::move(sole_));
  } else {
    const auto entry = in_flight_.find(operation.key);
    ending_.push_back(std::move(entry->second));
    in_flight_.erase(entry);
  }
  if (const OperationPtr successor = std::move(operation.successor)) {
    push_fresh(successor.get());
    in_flight_.emplace(std::string_view(successor->key), successor);
    if (--successors_ == 0 && join_ != nullptr) push_fresh(join_);
  }
  if (&operation == join_) {
    join_ = nullptr;
    // Restart the numbering, since the ranks have submitted different numbers of unnamed
    // operations.
    unnamed_counts_.clear();
    unnamed_count_ = 0;
  }
}

void Registry::close(ErrorCode code, const std::string& cause, int origin_rank) {
  std::vector<Operation*> failing;
  do {
    failing.clear();
    {
      const std::lock_guard lock(mutex_);
      if (!closed_) {
        closed_.emplace(code, cause);
        unreported_origin_rank_ = origin_rank;
      }
      join_ = nullptr;
      for (const auto& [key, operation] : by_key()) {
        operation->error = abort_error(*operation);
        failing.push_back(operation.get());
      }
      fresh_.clear();
      has_fresh_ = false;
    }
    end(failing);  // This moves their successors up.
  } while (!failing.empty());
}

}  // namespace roundel::detail
