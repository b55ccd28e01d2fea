#include "engine/device/device_backend.hpp"

#include "protocol/describe.hpp"
#include "util/fail.hpp"

namespace roundel::detail {

Task DeviceBackend::begin(Assignment& assignment) {
  const auto [known, is_new] =
      teams_.try_emplace(assignment.team.job_ranks(), Known{DeviceTeam(*slot_.get(), next_team_)});
  auto& [team, partial] = known->second;
  std::string objection;
  if (is_new) {
    ++next_team_;
    co_await team.connect(assignment.team, spread_, config_, objection);
  }
  if (!objection.empty()) {
    teams_.erase(known);
    for (Operation* operation : assignment.operations) {
      const std::string name = describe_operation(assignment.action().collective, operation->key);
      operation->error.emplace(ErrorCode::Mismatch,
                               fmt::format("{} cannot complete: {}", name, objection));
    }
    co_return;
  }
  partial &= !assignment.batch.absent.empty();
  for (Operation* operation : assignment.operations)
    team.await(operation->ticket->hand_over_mark());
  assignment.device = &team;
}

void DeviceBackend::end(const Assignment& assignment) {
  const std::uint64_t jobs = assignment.device->last_job();
  Flight& flight =
      flights_.emplace_back(Flight{jobs, steady_time(), assignment.operations.front()->subject()});
  flying_ = true;
  for (Operation* operation : assignment.operations) {
    operation->ticket->set_jobs(jobs);
    for (const auto& input : operation->inputs) {
      if (input.owner) flight.owners.push_back(input.owner);
    }
    // Those are freed in a stream's order, and the stream may be gone before the flight ends.
    if (operation->ticket->has_allocated()) continue;
    for (const Tensor& output : operation->outputs) {
      if (output.owner) flight.owners.push_back(output.owner);
    }
  }
}

Task DeviceBackend::drop_teams(bool all) {
  for (auto known = teams_.begin(); known != teams_.end();) {
    if (!all && !known->second.partial) {
      ++known;
      continue;
    }
    dropping_ = true;
    co_await known->second.team.disconnect();
    known = teams_.erase(known);
  }
  dropping_ = false;
  retire();
}

void DeviceBackend::abandon() {
  if (!in_use()) return;
  if (!flights_.empty()) {
    log_.error(
        "the device may not finish the collectives in its stream. It is then stopped, so that "
        "nothing uses their outputs, and later CUDA calls of this process fail");
  }
  slot_.get()->abort();
  flights_.clear();
  flying_ = dropping_ = false;
}

bool DeviceBackend::retire() {
  if (!in_use()) return false;
  const std::uint64_t finished = slot_.get()->poll().finished;
  const std::size_t before = flights_.size();
  while (!flights_.empty() && flights_.front().jobs <= finished) flights_.pop_front();
  flying_ = !flights_.empty();
  return flights_.size() < before;
}

void DeviceBackend::tick() {
  retire();
  if (flights_.empty()) return;
  const Time now = steady_time();
  const Time age = now - flights_.front().start;
  const auto exceeds = [](Time time, Time limit) { return limit > Time::zero() && time >= limit; };
  const bool gives_up = exceeds(age, config_.stall_timeout);
  if (!gives_up && !exceeds(std::min(age, now - last_warning_), config_.stall_warning)) return;
  last_warning_ = now;
  const auto& [key, collective] = flights_.front().subject;
  const std::string report = fmt::format(
      "the device has not finished {} after {}: on some rank the stream that produces its input "
      "is stuck, or the network between the cards is",
      describe_operation(collective, key), format_time(age));
  if (gives_up) throw Error(ErrorCode::Stalled, report);
  log_.warning(report);
}

}  // namespace roundel::detail
