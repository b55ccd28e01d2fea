#include "engine/monitor/recorder.hpp"

#include <algorithm>

#include "protocol/describe.hpp"

namespace roundel::detail {
namespace {

/// An eager operation's run time is capped at this. Any longer time went to other work on this
/// rank.
constexpr Time kLongestEager = std::chrono::microseconds(50);

}  // namespace

Stats Recorder::stats() const {
  const std::lock_guard lock(mutex_);
  Stats stats{.seconds_waited = waited_};
  for (std::size_t index = 0; index < totals_.size(); ++index) {
    stats.collectives.emplace(to_string(static_cast<Collective>(index)), totals_[index]);
  }
  return stats;
}

void Recorder::record(std::span<Operation* const> operations, auto&& last_of, Time now) {
  const Collective collective = operations.front()->action().collective;
  const std::lock_guard lock(mutex_);
  Stats::Totals& totals = totals_[static_cast<int>(collective)];
  const std::uint64_t bytes_before = totals.bytes;
  for (std::size_t index = 0; index < operations.size(); ++index) {
    Operation& operation = *operations[index];
    const Arrival last = last_of(index);
    operation.last = {last.time - host_.clock_offset(), last.rank};
    std::uint64_t bytes = 0;
    for (const Operation::Input& input : operation.inputs) bytes += input.bytes;
    totals.tensors += operation.inputs.size();
    totals.bytes += bytes;
    count_wait(operation);
    if (!tracing()) continue;
    trace_submission(operation);
    Event& event = add_event(Event::Kind::Ran, operation.op_info(), started_, now);
    event.peer = last.rank;
    event.count = operation.inputs.size();
    event.bytes = bytes;
  }
  totals.operations += operations.size();
  ++totals.batches;
  totals.seconds += to_seconds(now - started_);
  accounted_until_ = now;
  if (!tracing()) return;
  Event& event = add_event(Event::Kind::RanBatch, {"", collective}, started_, now);
  event.count = operations.size();
  event.bytes = totals.bytes - bytes_before;
}

void Recorder::end_batch(const Batch& batch, std::span<Operation* const> operations) {
  record(operations, [&](std::size_t index) { return batch.entries[index].last; }, steady_time());
}

// The run time starts at the last rank's submission, which saves reading the clock at the start.
void Recorder::end_eager(Operation& operation, Arrival last) {
  const Time now = steady_time();
  const Time earliest = std::max({operation.submitted, accounted_until_, now - kLongestEager});
  started_ = std::clamp(last.time - host_.clock_offset(), earliest, now);
  record(std::array{&operation}, [&](std::size_t) { return last; }, now);
}

void Recorder::count_wait(const Operation& operation) {
  const Arrival last = operation.last;
  const Time begin = std::max(operation.submitted, accounted_until_);
  const Time end = std::min(last.time, started_);
  if (last.rank == host_.rank() || end <= begin) return;
  waited_[last.rank] += to_seconds(end - begin);
  accounted_until_ = end;
  if (tracing()) add_event(Event::Kind::Waited, operation.op_info(), begin, end).peer = last.rank;
}

void Recorder::trace_submission(Operation& operation) {
  if (std::exchange(operation.traced, true)) return;
  add_event(Event::Kind::Submitted, operation.op_info(), operation.submitted, operation.submitted);
}

void Recorder::trace_failure(Operation& operation, const std::string& error) {
  if (!tracing()) return;
  trace_submission(operation);
  const Time now = steady_time();
  add_event(Event::Kind::Failed, operation.op_info(), now, now).error = error;
}

Event& Recorder::add_event(Event::Kind kind, OpInfo op_info, Time begin, Time end) {
  const Time offset = host_.clock_offset();
  return events_.emplace_back(Event{kind, std::move(op_info), begin + offset, end + offset});
}

}  // namespace roundel::detail
