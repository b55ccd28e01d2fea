#include "engine/executor.hpp"

#include <algorithm>
#include <cstring>

#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kMaxCachedGroups = 256;

/// Nothing is left to do: the decision to run a barrier shows that all ranks have submitted it.
Task barrier() { co_return; }

Task join(const Batch& batch, const Operation& operation, DeviceBackend& device) {
  const std::int32_t last = batch.entries.front().last.rank;
  std::memcpy(operation.outputs.front().data, &last, sizeof last);
  return device.drop_partial_groups();
}

}  // namespace

Executor::Executor(Network& network, const Host& host, DeviceBackend& device)
    : network_(network),
      host_(host),
      device_(device),
      peer_staging_(host),
      allreduce_(network, host),
      alltoall_(network, peer_staging_),
      reduce_collectives_(network, peer_staging_, allreduce_, alltoall_),
      copy_collectives_(network, alltoall_),
      cached_group_(group_for_key()) {}

Task Executor::run(const Batch& batch, std::span<Operation* const> operations) {
  if (advance_to(batch)) return change_group(batch, operations);
  cached_group_->group.begin_batch(batch_index_);
  return dispatch(batch, operations);
}

void Executor::skip(const Batch& batch) { advance_to(batch); }

void Executor::abandon(std::span<Operation* const> running) {
  device_.abandon();
  // Transfers also read and write the tensors themselves.
  for (const Operation* operation : running) {
    if (operation->dependency) continue;
    for (const auto& input : operation->inputs) network_.abandon(input.owner);
    for (const Tensor& output : operation->outputs) network_.abandon(output.owner);
  }
  network_.abandon(host_.staging_owner());
  network_.abandon(allreduce_.buffer_owner());
  network_.abandon(peer_staging_.buffer_owner());
}

/// Returns whether this batch has other ranks than the previous one.
bool Executor::advance_to(const Batch& batch) {
  ++batch_index_;
  const std::string_view scope = scope_of(batch.entries.front().key);
  if (scope == group_key_.first && batch.absent == group_key_.second) return false;
  group_key_ = {std::string(scope), batch.absent};
  return true;
}

std::shared_ptr<Executor::CachedGroup> Executor::group_for_key() {
  if (const auto known = group_cache_.find(group_key_); known != group_cache_.end())
    return known->second;
  if (group_cache_.size() == kMaxCachedGroups) group_cache_.clear();
  const auto& [scope, absent] = group_key_;
  const std::vector<int> members = members_of(scope, host_.layout().size());
  std::vector<int> present;
  std::set_difference(members.begin(), members.end(), absent.begin(), absent.end(),
                      std::back_inserter(present));
  return group_cache_[group_key_] =
             std::make_shared<CachedGroup>(CachedGroup{members, ActiveGroup(host_, present)});
}

// The ranks of a rank's previous group may still be reading its staging buffer, and the new group
// does not know about them. So each rank first waits for its previous group, and then signals the
// new one.
Task Executor::change_group(const Batch& batch, std::span<Operation* const> operations) {
  co_await cached_group_->group.all_arrived();
  cached_group_ = group_for_key();
  cached_group_->group.begin_batch(batch_index_);
  cached_group_->group.arrive();
  co_await dispatch(batch, operations);
}

Task Executor::dispatch(const Batch& batch, std::span<Operation* const> operations) {
  const BatchContext context{batch, operations, cached_group_->group, cached_group_->members};
  return operations.front()->dependency ? on_device(context) : carry_out(context);
}

Task Executor::on_device(BatchContext context) {
  co_await allocate_callers_outputs(context);
  co_await device_.begin(context);
  if (context.device == nullptr) co_return;
  co_await carry_out(context);
  device_.end(context);
}

Task Executor::carry_out(const BatchContext& context) {
  const Action& action = context.action();
  switch (action.collective) {
    case Collective::Allreduce:
      if (action.op == ReduceOp::Adasum) return reduce_collectives_.adasum(context);
      return reduce_collectives_.allreduce(context);
    case Collective::Reducescatter: return reduce_collectives_.reducescatter(context);
    case Collective::Broadcast: return copy_collectives_.broadcast(context);
    case Collective::Allgather: return copy_collectives_.allgather(context);
    case Collective::Alltoall: return copy_collectives_.alltoall(context);
    case Collective::Join: return join(context.batch, *context.operations.front(), device_);
    case Collective::Exit:  // It ends with the engine, and is in no batch.
    case Collective::Barrier: break;
  }
  return barrier();
}

}  // namespace roundel::detail
