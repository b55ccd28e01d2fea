#include "engine/progress.hpp"

#include <algorithm>

#include "protocol/keys.hpp"
#include "status/status_event.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// Whether it is an allreduce in place, with each tensor at the start of registered memory.
bool is_registered(const Operation& operation) {
  if (operation.action().collective != Collective::Allreduce) return false;
  for (std::size_t index = 0; const auto& [data, bytes, owner] : operation.inputs) {
    const bool is_in_place = data == operation.outputs[index++].data;
    if (bytes > 0 && !(is_in_place && operation.dependency->context()->is_registered(data)))
      return false;
  }
  return true;
}

/// Whether the operation's tensors are in the arena, where other ranks can access them without
/// copies.
bool lies_in(const Arena* arena, const Operation& operation) {
  if (operation.dependency) return is_registered(operation);
  if (arena == nullptr) return false;
  const Collective collective = operation.action().collective;
  if (collective == Collective::Broadcast || collective == Collective::Allgather) return false;
  for (std::size_t index = 0; index < operation.inputs.size(); ++index) {
    const auto& [data, bytes, owner] = operation.inputs[index];
    if (bytes > 0 && !arena->contains(data, bytes)) return false;
    if (collective != Collective::Allreduce) continue;
    if (bytes > 0 && !arena->contains(operation.outputs[index].data, bytes)) return false;
  }
  return true;
}

}  // namespace

Progress::Progress(Bootstrap& bootstrap, Network& network, const Host& host, Registry& registry,
                   const LazyDeviceContext& lazy_context, const Config& config, const Log& log)
    : bootstrap_(bootstrap),
      host_(host),
      registry_(registry),
      log_(log),
      tree_(host.layout()),
      negotiator_(tree_, host.rank(), config.fusion_threshold),
      channel_(network, host, tree_.parent(host.rank()), tree_.children(host.rank())),
      eager_slots_(host, channel_),
      eager_(host, eager_slots_),
      device_(network, lazy_context, config, log),
      executor_(network, host, device_),
      monitor_({bootstrap, host, tree_, channel_, negotiator_, registry}, config, log) {}

bool Progress::advance() noexcept {
  if (finished_.load(std::memory_order_relaxed)) return false;
  try {
    const bool negotiated = negotiate();
    // Finish an eager collective before running the log, which may hold the shutdown of a rank that
    // has already finished that collective.
    const bool eager = advance_eager();
    if (device_.busy()) device_.retire();
    const bool carried_out = carry_out_log();
    const bool ticked = tick_due() && !finished_ && tick();
    if (negotiator_.finished() && channel_.flushed()) finished_ = true;
    return negotiated || eager || carried_out || ticked ||
           finished_.load(std::memory_order_relaxed);
  } catch (const Error& error) {
    fail_engine(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    fail_engine(ErrorCode::OutOfMemory, "out of memory");
  } catch (const std::exception& error) {
    fail_engine(ErrorCode::System, error.what());
  }
  return true;
}

void Progress::leave(std::string_view reason) {
  // Operations that were submitted before the shutdown may still complete.
  take_submissions();
  if (offered_ != nullptr) end_offer(eager_slots_.outcome() == EagerSlots::Outcome::Matched);
  negotiator_.close({.cause = fmt::format("Roundel has been shut down by rank {}, which {}",
                                          host_.rank(), reason),
                     .origin_rank = host_.rank()});
  unsent_ = true;
}

void Progress::fail_engine(ErrorCode code, std::string_view reason) noexcept {
  abort(code, fmt::format("the engine of rank {} failed: {}", host_.rank(), reason), host_.rank());
}

void Progress::abort(ErrorCode code, const std::string& cause, int origin_rank) noexcept {
  try {
    monitor_.trace_shutdown(cause);
    monitor_.take_root_messages();
    negotiator_.close({cause, ErrorCode::Shutdown, true, origin_rank});
    send_messages();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first cause is reported
  }
  fail_operations({cause, code, true, origin_rank});
}

bool Progress::negotiate() {
  const bool submitted = registry_.has_fresh();
  if (submitted) take_submissions();
  unsent_ |= channel_.poll(
      [&](int peer, std::string_view message) {
        monitor_.heartbeat().hear(peer);
        if (!eager_slots_.receive(peer, message)) negotiator_.receive(peer, message);
      },
      [&](int peer, Time time) { monitor_.heartbeat().hear(peer, time); });
  if (!std::exchange(unsent_, false)) return submitted;
  send_messages();
  return true;
}

// Routine ticks are not progress, or they would keep a waiting thread from sleeping.
bool Progress::tick() {
  tick_due_ = false;
  const bool stuck = task_ && !task_moved_;
  task_moved_ = false;
  if (const auto peer_failure = monitor_.tick(stuck)) {
    log_.error(peer_failure->cause);
    abort(ErrorCode::Shutdown, peer_failure->cause, peer_failure->rank);
    return true;
  }
  device_.tick();
  send_messages();
  return !task_ && !negotiator_.log().empty();
}

// An operation is offered for an eager round only if no other is in flight: several gain more from
// fusion. A timeline starts and stops in log order, so rank 0 offers nothing while it writes one.
void Progress::take_submissions() {
  registry_.take_fresh(fresh_);
  if (fresh_.size() == 1 && registry_.size() == 1 && !negotiator_.leaving() &&
      !monitor_.timeline_is_open() && eager_.offer(*fresh_.front())) {
    offered_ = fresh_.front();
    return;
  }
  for (Operation* operation : fresh_) {
    // An eager round needs all ranks, and a process set's operation must not wait for non-members.
    if (offered_ != nullptr && !operation->members) {
      held_.push_back(operation);
    } else {
      announce(*operation);
    }
  }
}

void Progress::announce(const Operation& operation) {
  unsent_ = true;
  const Time time = operation.submitted + host_.clock_offset();
  if (operation.action().collective == Collective::Join) return negotiator_.join(time);
  if (operation.action().collective == Collective::Exit) return negotiator_.exit(time);
  ReadyRequest request{operation.key,
                       operation.signature,
                       lies_in(host_.arena().get(), operation),
                       {time, host_.rank()}};
  if (!operation.rows.empty())
    request.extents.push_back({host_.rank(), {operation.rows.begin(), operation.rows.end()}});
  negotiator_.mark_ready(std::move(request));
}

bool Progress::advance_eager() {
  if (offered_ == nullptr) return decline_offers();
  const EagerSlots::Outcome outcome = eager_slots_.outcome();
  if (outcome == EagerSlots::Outcome::Pending) return false;
  end_offer(outcome == EagerSlots::Outcome::Matched);
  if (std::exchange(unsent_, false)) send_messages();
  return true;
}

// A rank with operations in negotiation cannot take part in an eager round, so it must decline. It
// waits one more check first, since the decision that ends those operations may already be on its
// way.
bool Progress::decline_offers() {
  const bool is_negotiating = !registry_.empty() && !registry_.has_fresh() &&
                              negotiator_.log().empty() && !negotiator_.leaving();
  const bool is_asked = is_negotiating && eager_slots_.is_open() && eager_slots_.has_begun();
  if (std::exchange(may_decline_, is_asked) && is_asked) eager_slots_.decline();
  return is_asked;
}

void Progress::end_offer(bool has_matched) {
  Operation* const operation = std::exchange(offered_, nullptr);
  if (has_matched) {
    monitor_.recorder().end_eager(*operation, eager_.complete(*operation));
    registry_.end({&operation, 1});
    monitor_.flush_recorder_if_full();
  } else {
    announce(*operation);
  }
  for (const Operation* later : held_) announce(*later);
  held_.clear();
}

// Rank 0 handles its RootMessages after the flush, when the log holds every decision that follows
// from earlier requests.
void Progress::send_messages() {
  do {
    negotiator_.flush([&](int peer, std::string_view message) { channel_.send(peer, message); });
  } while (monitor_.take_root_messages());
}

bool Progress::carry_out_log() {
  std::deque<Decision>& log = negotiator_.log();
  if (log.empty()) return false;

  const std::optional<Shutdown>& shutdown = negotiator_.shutdown();
  if (shutdown && shutdown->abrupt) {
    close(*shutdown);
    return true;
  }
  if (std::holds_alternative<Shutdown>(log.front())) return wind_down(*shutdown);
  if (const auto* batch = std::get_if<Batch>(&log.front())) return carry_out(*batch);
  if (const auto* rejection = std::get_if<Rejection>(&log.front())) {
    reject(*rejection);
  } else if (const auto* query = std::get_if<StallQuery>(&log.front())) {
    take_submissions();
    monitor_.take(*query);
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
    running_.clear();
    negotiator_.log().pop_front();
    monitor_.flush_recorder_if_full();
  }
  return true;
}

// Other ranks' GPUs may still need this rank's GPU to finish its jobs.
bool Progress::wind_down(const Shutdown& shutdown) {
  if (!task_) task_.emplace(device_.drop_all_groups());
  if (!task_->step()) return false;
  task_moved_ = true;
  if (task_->done()) {
    task_.reset();
    close(shutdown);
  }
  return true;
}

void Progress::reject(const Rejection& rejection) {
  if (!takes_part(rejection.key, rejection.absent)) return;
  Operation* const operation = &registry_.find(rejection.key);
  const bool is_exit = rejection.exited_rank >= 0;
  // The program may never learn that a spare receive has failed.
  if (is_exit && !operation->is_spare_receive())
    report_status(EventType::PeerFailed, bootstrap_.launcher_rank(rejection.exited_rank));
  monitor_.recorder().trace_failure(*operation, rejection.message);
  operation->error.emplace(is_exit ? ErrorCode::Shutdown : ErrorCode::Mismatch, rejection.message);
  registry_.end({&operation, 1});
}

void Progress::close(const Shutdown& shutdown) {
  monitor_.trace_shutdown(shutdown.cause);
  negotiator_.log().clear();
  send_messages();
  fail_operations(shutdown);
}

void Progress::fail_operations(const Shutdown& shutdown) {
  const int origin_rank =
      shutdown.origin_rank < 0 ? -1 : bootstrap_.launcher_rank(shutdown.origin_rank);
  if (shutdown.abrupt) {
    // A failed rank will not take part in the batches that are still due.
    executor_.abandon(running_);
    running_.clear();
    task_.reset();
    report_status(EventType::Lost, origin_rank, shutdown.cause);
  }
  offered_ = nullptr;
  held_.clear();
  registry_.close(shutdown.code, shutdown.cause, origin_rank);
  // After a failure, the children's ShutdownAcks may never arrive.
  if (shutdown.abrupt) finished_ = true;
}

}  // namespace roundel::detail
