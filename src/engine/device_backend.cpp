#include "engine/device_backend.hpp"

#include "protocol/describe.hpp"
#include "util/fail.hpp"

namespace roundel::detail {

Task DeviceBackend::begin(BatchContext& context) {
  const auto [known, is_new] = groups_.try_emplace(
      context.group.job_ranks(), GroupEntry{DeviceGroup(*lazy_context_.get(), next_group_)});
  auto& [group, partial] = known->second;
  std::string error_text;
  if (is_new) {
    ++next_group_;
    co_await group.connect(context.group, broadcast_allgather_, config_, error_text);
  }
  if (!error_text.empty()) {
    groups_.erase(known);
    for (Operation* operation : context.operations) {
      const std::string name = describe_operation(context.action().collective, operation->key);
      operation->error.emplace(ErrorCode::Mismatch,
                               fmt::format("{} cannot complete: {}", name, error_text));
    }
    co_return;
  }
  partial &= !context.batch.absent.empty();
  for (Operation* operation : context.operations) {
    for (roundel_mark* mark : operation->dependency->hand_over_marks()) group.await(mark);
  }
  context.device = &group;
}

void DeviceBackend::end(const BatchContext& context) {
  const std::uint64_t jobs = context.device->last_job();
  PendingBatch& pending = pending_batches_.emplace_back(
      PendingBatch{jobs, steady_time(), context.operations.front()->op_info()});
  has_pending_ = true;
  for (Operation* operation : context.operations) {
    operation->dependency->set_jobs(jobs);
    for (const auto& input : operation->inputs) {
      if (input.owner) pending.owners.push_back(input.owner);
    }
    // Outputs from the pool are freed on a stream, which may be destroyed before the batch
    // finishes.
    if (operation->dependency->has_used_pool()) continue;
    for (const Tensor& output : operation->outputs) {
      if (output.owner) pending.owners.push_back(output.owner);
    }
  }
}

Task DeviceBackend::drop_groups(bool all) {
  for (auto known = groups_.begin(); known != groups_.end();) {
    if (!all && !known->second.partial) {
      ++known;
      continue;
    }
    dropping_ = true;
    co_await known->second.group.disconnect();
    known = groups_.erase(known);
  }
  dropping_ = false;
  retire();
}

void DeviceBackend::abandon() {
  if (!in_use()) return;
  if (!pending_batches_.empty()) {
    log_.error(
        "the device may not finish the collectives in its stream. If another stream waits for "
        "them, all are stopped, and later CUDA calls of this process fail");
  }
  lazy_context_.get()->abort();
  pending_batches_.clear();
  has_pending_ = dropping_ = false;
}

bool DeviceBackend::retire() {
  if (!in_use()) return false;
  const std::uint64_t finished = lazy_context_.get()->poll().finished;
  const std::size_t before = pending_batches_.size();
  while (!pending_batches_.empty() && pending_batches_.front().jobs <= finished)
    pending_batches_.pop_front();
  has_pending_ = !pending_batches_.empty();
  return pending_batches_.size() < before;
}

void DeviceBackend::tick() {
  retire();
  if (pending_batches_.empty()) return;
  const Time now = steady_time();
  const Time age = now - pending_batches_.front().start;
  const auto exceeds = [](Time time, Time limit) { return limit > Time::zero() && time >= limit; };
  const bool gives_up = exceeds(age, config_.stall_timeout);
  if (!gives_up && !exceeds(std::min(age, now - last_warning_), config_.stall_warning)) return;
  last_warning_ = now;
  const auto& [key, collective] = pending_batches_.front().op_info;
  const std::string report = fmt::format(
      "the device has not finished {} after {}: on some rank the stream that produces its input "
      "is stuck, or the network between the GPUs is",
      describe_operation(collective, key), format_time(age));
  if (gives_up) throw Error(ErrorCode::Stalled, report);
  log_.warning(report);
}

}  // namespace roundel::detail
