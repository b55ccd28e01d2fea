#include "engine/registry.hpp"

#include "core/fail.hpp"
#include "protocol/describe.hpp"

namespace roundel::detail {
namespace {

std::string describe(const Operation& operation) {
  return describe_operation(operation.signature.collective, operation.name);
}

Error cut_short(const Operation& operation, const Error& cause) {
  return {cause.code(), fmt::format("{} cannot complete: {}", describe(operation), cause.what())};
}

// Horovod keeps a name apart for each kind of collective, so scripts may use one name for two kinds
// at once. They take turns here, so that ranks that disagree on the kind still get an error.
void queue_behind(Operation* earlier, const OperationPtr& operation) {
  for (;; earlier = earlier->successor.get()) {
    if (earlier->signature.collective == operation->signature.collective) {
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
  if (closed_) throw cut_short(*operation, *closed_);
  if (operation->name.empty()) operation->name = serial_name(unnamed_count_++);
  const auto [entry, is_new] = in_flight_.try_emplace(operation->name, operation);
  if (!is_new) return queue_behind(entry->second.get(), operation);
  in_flight_count_.store(in_flight_.size(), std::memory_order_relaxed);
  push_fresh(operation.get());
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

Operation& Registry::named(std::string_view name) {
  const auto entry = in_flight_.find(name);
  if (entry == in_flight_.end()) fail(ErrorCode::System, "a decision names no operation in flight");
  return *entry->second;
}

void Registry::find(std::span<const Batch::Entry> entries, std::vector<Operation*>& found) {
  found.clear();
  const std::lock_guard lock(mutex_);
  for (const Batch::Entry& entry : entries) found.push_back(&named(entry.name));
}

void Registry::end(std::span<Operation* const> operations) {
  {
    const std::lock_guard lock(mutex_);
    for (Operation* operation : operations) {
      const auto entry = in_flight_.find(operation->name);
      ending_.push_back(std::move(entry->second));
      in_flight_.erase(entry);
      if (OperationPtr successor = std::move(operation->successor)) {
        push_fresh(successor.get());
        in_flight_.emplace(std::string_view(successor->name), successor);
      }
    }
    in_flight_count_.store(in_flight_.size(), std::memory_order_relaxed);
  }
  // The names are free before anyone can see the end, and owners are dropped outside the lock.
  for (const OperationPtr& operation : ending_) {
    operation->input_owner.reset();
    operation->ended.store(true, std::memory_order_release);
  }
  ending_.clear();
}

void Registry::reject(std::string_view name, const Error& error) {
  Operation* operation = nullptr;
  {
    const std::lock_guard lock(mutex_);
    operation = &named(name);
  }
  operation->error = error;
  end({&operation, 1});
}

void Registry::close(ErrorCode code, const std::string& cause) {
  std::vector<Operation*> doomed;
  do {
    doomed.clear();
    {
      const std::lock_guard lock(mutex_);
      if (!closed_) closed_.emplace(code, cause);
      for (const auto& [name, operation] : in_flight_) {
        operation->error = cut_short(*operation, *closed_);
        doomed.push_back(operation.get());
      }
      fresh_.clear();
      has_fresh_ = false;
    }
    end(doomed);  // This moves their successors up.
  } while (!doomed.empty());
}

}  // namespace roundel::detail
