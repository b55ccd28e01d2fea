#include "engine/executor.hpp"

#include <algorithm>
#include <cstring>

#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kMaxKnownCrews = 256;

/// The decision itself shows that all ranks have come.
Task barrier() { co_return; }

Task join(const Batch& batch, const Operation& operation, DeviceBackend& device) {
  const std::int32_t last = batch.entries.front().last.rank;
  std::memcpy(operation.outputs.front().data, &last, sizeof last);
  return device.drop_partial_teams();
}

}  // namespace

Executor::Executor(Network& network, const Host& host, DeviceBackend& device)
    : network_(network),
      host_(host),
      device_(device),
      cells_(host),
      allreduce_(network, host),
      alltoall_(network, cells_),
      reductions_(network, cells_, allreduce_, alltoall_),
      movements_(network, alltoall_),
      crew_(crew_for_roster()) {}

Task Executor::run(const Batch& batch, std::span<Operation* const> operations) {
  if (advance_to(batch)) return change_crew(batch, operations);
  crew_->team.begin_batch(batch_index_);
  return dispatch(batch, operations);
}

void Executor::skip(const Batch& batch) { advance_to(batch); }

void Executor::abandon() {
  device_.abandon();
  network_.abandon(host_.slot_owner());
  network_.abandon(allreduce_.buffer_owner());
  network_.abandon(cells_.buffer_owner());
}

/// Returns whether other ranks take part than in the batch before.
bool Executor::advance_to(const Batch& batch) {
  ++batch_index_;
  const std::string_view scope = scope_of(batch.entries.front().key);
  if (scope == roster_.first && batch.absent == roster_.second) return false;
  roster_ = {std::string(scope), batch.absent};
  return true;
}

std::shared_ptr<Executor::Crew> Executor::crew_for_roster() {
  if (const auto known = known_crews_.find(roster_); known != known_crews_.end())
    return known->second;
  if (known_crews_.size() == kMaxKnownCrews) known_crews_.clear();
  const auto& [scope, absent] = roster_;
  const std::vector<int> members = members_of(scope, host_.layout().size());
  std::vector<int> present;
  std::set_difference(members.begin(), members.end(), absent.begin(), absent.end(),
                      std::back_inserter(present));
  return known_crews_[roster_] = std::make_shared<Crew>(Crew{members, Team(host_, present)});
}

// A slot may still be read by the ranks of its owner's previous team, of which the new team knows
// nothing. So each rank waits for those first, and then tells the new team.
Task Executor::change_crew(const Batch& batch, std::span<Operation* const> operations) {
  co_await crew_->team.all_arrived();
  crew_ = crew_for_roster();
  crew_->team.begin_batch(batch_index_);
  crew_->team.arrive();
  co_await dispatch(batch, operations);
}

Task Executor::dispatch(const Batch& batch, std::span<Operation* const> operations) {
  const Assignment assignment{batch, operations, crew_->team, crew_->members};
  return operations.front()->ticket ? on_device(assignment) : carry_out(assignment);
}

Task Executor::on_device(Assignment assignment) {
  co_await device_.begin(assignment);
  if (assignment.device == nullptr) co_return;
  co_await carry_out(assignment);
  device_.end(assignment);
}

Task Executor::carry_out(const Assignment& assignment) {
  const Action& action = assignment.action();
  switch (action.collective) {
    case Collective::Allreduce:
      if (action.op == ReduceOp::Adasum) return reductions_.adasum(assignment);
      return reductions_.allreduce(assignment);
    case Collective::Reducescatter: return reductions_.reducescatter(assignment);
    case Collective::Broadcast: return movements_.broadcast(assignment);
    case Collective::Allgather: return movements_.allgather(assignment);
    case Collective::Alltoall: return movements_.alltoall(assignment);
    case Collective::Join: return join(assignment.batch, *assignment.operations.front(), device_);
    case Collective::Barrier: break;
  }
  return barrier();
}

}  // namespace roundel::detail
