#include "op_handle.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <tuple>

namespace roundel::tensorflow {
namespace {

using Name = std::tuple<std::string, std::vector<std::int32_t>, Collective>;

constexpr std::size_t kFewestNamesToSweep = 1024;

struct HandleRegistry {
  std::mutex mutex;
  std::int64_t issued = 0;
  std::map<std::vector<std::int32_t>, std::int64_t> unnamed_by_ranks;
  std::map<std::int64_t, PendingOpPtr> unclaimed;
  std::vector<PendingOpPtr> abandoned;
  /// The latest operation under each name.
  std::map<Name, std::weak_ptr<const PendingOp>> latest;
  std::size_t names_to_sweep = kFewestNamesToSweep;

  void remember_name(const PendingOpPtr& pending_op) {
    const Request& request = pending_op->request();
    latest[{request.name, request.ranks, request.kind}] = pending_op;
    if (latest.size() < names_to_sweep) return;
    std::erase_if(latest, [](const auto& entry) { return entry.second.expired(); });
    names_to_sweep = std::max(kFewestNamesToSweep, 2 * latest.size());
  }
};

// Never destroyed, since TensorFlow drops tensors until the process ends.
HandleRegistry& table() {
  static auto& instance = *new HandleRegistry;
  return instance;
}

/// With less alignment, TensorFlow would copy the handle and free the original at once.
struct alignas(64) OpHandle {
  std::array<std::int64_t, 2> number_and_position{};

  ~OpHandle() {
    const std::lock_guard lock(table().mutex);
    if (auto entry = table().unclaimed.extract(number_and_position[0])) {
      table().abandoned.push_back(std::move(entry.mapped()));
    }
  }
};

void drop_abandoned_pending_ops_that_ended() {
  std::vector<PendingOpPtr> pending_ops;
  {
    const std::lock_guard lock(table().mutex);
    pending_ops.swap(table().abandoned);
  }
  std::erase_if(pending_ops, [](const PendingOpPtr& pending_op) { return pending_op->ended(); });
  if (pending_ops.empty()) return;
  const std::lock_guard lock(table().mutex);
  table().abandoned.insert(table().abandoned.end(), pending_ops.begin(), pending_ops.end());
}

}  // namespace

TensorRef make_op_handle(PendingOpPtr pending_op, std::optional<std::int64_t> position,
                         std::int32_t dtype) {
  drop_abandoned_pending_ops_that_ended();
  const auto op_handle = std::make_shared<OpHandle>();
  auto& fields = op_handle->number_and_position;
  {
    const std::lock_guard lock(table().mutex);
    if (pending_op->request().name.empty()) {
      position = ++table().unnamed_by_ranks[pending_op->request().ranks];
    } else {
      table().remember_name(pending_op);
    }
    fields = {++table().issued, position.value_or(0)};
    table().unclaimed.emplace(fields[0], std::move(pending_op));
  }
  constexpr std::array<std::int64_t, 2> kShape{2, 2};
  const std::int32_t ndim = dtype == ROUNDEL_INT64 ? 1 : 2;
  return TensorRef::sharing({fields.data(), kShape.data(), ndim, dtype, ROUNDEL_CPU, 0}, op_handle);
}

std::int64_t unnamed_since(std::int64_t position, const std::vector<std::int32_t>& ranks) {
  const std::lock_guard lock(table().mutex);
  return table().unnamed_by_ranks[ranks] - position;
}

PendingOpPtr take_pending_op(const TensorRef& op_handle) {
  const std::span<const std::int64_t> number = op_handle.elements<std::int64_t>();
  const std::lock_guard lock(table().mutex);
  auto entry = table().unclaimed.extract(number.empty() ? 0 : number.front());
  if (!entry)
    throw Failure(Code::InvalidArgument, "RoundelWait needs an op handle from RoundelStart");
  return std::move(entry.mapped());
}

void await_turn(const Request& request) {
  PendingOpPtr earlier;
  {
    const std::lock_guard lock(table().mutex);
    const auto entry = table().latest.find({request.name, request.ranks, request.kind});
    if (entry != table().latest.end()) earlier = entry->second.lock();
  }
  if (earlier) std::ignore = earlier->ends_within(std::chrono::nanoseconds::max());
}

}  // namespace roundel::tensorflow
