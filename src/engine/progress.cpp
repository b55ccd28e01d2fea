#include "engine/progress.hpp"

#include <algorithm>

#include "protocol/keys.hpp"
#include "status/status_event.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// Whether other ranks can reach all that they need to carry the operation out without copies.
bool lies_in(const Arena& arena, const Operation& operation) {
  const Collective collective = operation.action().collective;
  if (operation.ticket) return false;
  if (collective == Collective::Broadcast || collective == Collective::Allgather) return false;
  for (std::size_t index = 0; index < operation.inputs.size(); ++index) {
    const auto& [data, bytes, owner] = operation.inputs[index];
    if (bytes > 0 && !arena.contains(data, bytes)) return false;
    if (collective != Collective::Allreduce) continue;
    if (bytes > 0 && !arena.contains(operation.outputs[index].data, bytes)) return false;
  }
  return true;
}

}  // namespace

Progress::Progress(Network& network, const Host& host, Registry& registry,
                   const CardSlot& card_slot, const Config& config, const Log& log)
    : network_(network),
      host_(host),
      registry_(registry),
      log_(log),
      tree_(host.layout()),
      negotiator_(tree_, host.rank(), config.fusion_threshold),
      channel_(network, host, tree_.parent(host.rank()), tree_.children(host.rank())),
      device_(network, card_slot, config, log),
      executor_(network, host, device_),
      monitor_({network, host, tree_, channel_, negotiator_, registry}, config, log) {}

bool Progress::advance() noexcept {
  if (finished_.load(std::memory_order_relaxed)) return false;
  try {
    const bool negotiated = negotiate();
    if (device_.busy()) device_.retire();
    const bool carried_out = carry_out_log();
    const bool ticked = tick_due() && !finished_ && tick();
    if (negotiator_.finished() && channel_.flushed()) finished_ = true;
    return negotiated || carried_out || ticked || finished_.load(std::memory_order_relaxed);
  } catch (const Error& error) {
    fail_engine(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    fail_engine(ErrorCode::OutOfMemory, "out of memory");
  } catch (const std::exception& error) {
    fail_engine(ErrorCode::System, error.what());
  }
  return true;
}

void Progress::leave(std::string_view deed) {
  // What was submitted before may still complete.
  cast_votes();
  negotiator_.close(
      {.cause = fmt::format("Roundel has been shut down by rank {}, which {}", host_.rank(), deed),
       .culprit = host_.rank()});
  unsent_ = true;
}

void Progress::fail_engine(ErrorCode code, std::string_view reason) noexcept {
  abort(code, fmt::format("the engine of rank {} failed: {}", host_.rank(), reason), host_.rank());
}

void Progress::abort(ErrorCode code, const std::string& cause, int culprit) noexcept {
  try {
    monitor_.trace_closure(cause);
    monitor_.take_notes();
    negotiator_.close({cause, ErrorCode::Shutdown, true, culprit});
    send_messages();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first cause is reported
  }
  fail_operations({cause, code, true, culprit});
}

bool Progress::negotiate() {
  if (registry_.has_fresh()) {
    cast_votes();
    unsent_ = true;
  }
  unsent_ |= channel_.poll(
      [&](int peer, std::string_view message) {
        monitor_.pulse().hear(peer);
        negotiator_.receive(peer, message);
      },
      [&](int peer, Time time) { monitor_.pulse().hear(peer, time); });
  if (!std::exchange(unsent_, false)) return false;
  send_messages();
  return true;
}

// Routine ticks are not progress, or they would keep a waiting thread from sleeping.
bool Progress::tick() {
  tick_due_ = false;
  const bool stuck = task_ && !task_moved_;
  task_moved_ = false;
  if (const auto loss = monitor_.tick(stuck)) {
    log_.error(loss->cause);
    abort(ErrorCode::Shutdown, loss->cause, loss->rank);
    return true;
  }
  device_.tick();
  send_messages();
  return !task_ && !negotiator_.log().empty();
}

void Progress::cast_votes() {
  registry_.take_fresh(fresh_);
  const Arena* arena = host_.arena().get();
  const Time offset = host_.clock_offset();
  for (const Operation* operation : fresh_) {
    const Collective collective = operation->action().collective;
    if (collective == Collective::Join) {
      negotiator_.join(operation->submitted + offset);
      continue;
    }
    Vote vote{operation->key,
              operation->signature,
              arena != nullptr && lies_in(*arena, *operation),
              {operation->submitted + offset, host_.rank()}};
    if (!operation->rows.empty()) vote.extents.push_back({host_.rank(), operation->rows});
    negotiator_.vote(std::move(vote));
  }
}

// Notes are taken after a flush, when the log holds all that the votes before them have decided.
void Progress::send_messages() {
  do {
    negotiator_.flush([&](int peer, std::string_view message) { channel_.send(peer, message); });
  } while (monitor_.take_notes());
}

bool Progress::carry_out_log() {
  std::deque<Decision>& log = negotiator_.log();
  if (log.empty()) return false;

  const std::optional<Closure>& closure = negotiator_.closure();
  if (closure && closure->abrupt) {
    close(*closure);
    return true;
  }
  if (std::holds_alternative<Closure>(log.front())) return wind_down(*closure);
  if (const auto* batch = std::get_if<Batch>(&log.front())) return carry_out(*batch);
  if (const auto* rejection = std::get_if<Rejection>(&log.front())) {
    reject(*rejection);
  } else if (const auto* inquiry = std::get_if<Inquiry>(&log.front())) {
    cast_votes();
    monitor_.take(*inquiry);
  } else {
    monitor_.take(std::get<Tracing>(log.front()));
  }
  log.pop_front();
  send_messages();
  return true;
}

bool Progress::takes_part(std::string_view key, const std::vector<int>& absent) {
  if (std::binary_search(absent.begin(), absent.end(), host_.rank())) return false;
  return scope_of(key).empty() || registry_.holds(key);
}

bool Progress::carry_out(const Batch& batch) {
  if (!task_) {
    if (!takes_part(batch.entries.front().key, batch.absent)) {
      executor_.skip(batch);
      negotiator_.log().pop_front();
      return true;
    }
    registry_.find(batch.entries, running_);
    monitor_.recorder().start_batch();
    task_.emplace(executor_.run(batch, running_));
  }
  if (!task_->step()) return false;
  task_moved_ = true;
  if (task_->done()) {
    task_.reset();
    monitor_.recorder().end_batch(batch, running_);
    registry_.end(running_);
    negotiator_.log().pop_front();
    monitor_.relieve_recorder();
  }
  return true;
}

// Other ranks' devices may still need this one's.
bool Progress::wind_down(const Closure& closure) {
  if (!task_) task_.emplace(device_.drop_all_teams());
  if (!task_->step()) return false;
  task_moved_ = true;
  if (task_->done()) {
    task_.reset();
    close(closure);
  }
  return true;
}

void Progress::reject(const Rejection& rejection) {
  if (!takes_part(rejection.key, rejection.absent)) return;
  Operation* const operation = &registry_.find(rejection.key);
  monitor_.recorder().trace_failure(*operation, rejection.message);
  operation->error.emplace(ErrorCode::Mismatch, rejection.message);
  registry_.end({&operation, 1});
}

void Progress::close(const Closure& closure) {
  monitor_.trace_closure(closure.cause);
  negotiator_.log().clear();
  send_messages();
  fail_operations(closure);
}

void Progress::fail_operations(const Closure& closure) {
  const int culprit = closure.culprit < 0 ? -1 : network_.launcher_rank(closure.culprit);
  if (closure.abrupt) {
    // A failed rank will not take part in the batches that are still due.
    executor_.abandon();
    task_.reset();
    tell_supervisor(News::Lost, culprit, closure.cause);
  }
  registry_.close(closure.code, closure.cause, culprit);
  // After a failure, farewells may never come.
  if (closure.abrupt) finished_ = true;
}

}  // namespace roundel::detail
