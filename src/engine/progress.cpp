#include "engine/progress.hpp"

#include "core/fail.hpp"

namespace roundel::detail {

Progress::Progress(Network& network, Host& host, Registry& registry, const Config& config)
    : host_(host),
      registry_(registry),
      tree_(host.layout()),
      negotiator_(tree_, host.rank(), config.fusion_threshold),
      channel_(network, host, tree_.parent(host.rank()), tree_.children(host.rank())),
      backend_(network, host) {}

bool Progress::advance() noexcept {
  if (finished_.load(std::memory_order_relaxed)) return false;
  try {
    const bool negotiated = negotiate();
    const bool carried_out = carry_out_log();
    if (closed_ && negotiator_.finished() && channel_.flushed()) finished_ = true;
    return negotiated || carried_out || finished_.load(std::memory_order_relaxed);
  } catch (const Error& error) {
    abort(error.code(), error.what());
  } catch (const std::bad_alloc&) {
    abort(ErrorCode::OutOfMemory, "out of memory");
  } catch (const std::exception& error) {
    abort(ErrorCode::System, error.what());
  }
  return true;
}

void Progress::leave() {
  // What was submitted before may still complete.
  cast_votes();
  negotiator_.leave();
  unsent_ = true;
}

void Progress::abort(ErrorCode code, const std::string& cause) noexcept {
  try {
    negotiator_.fail(cause);
    send_messages();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first cause is reported
  }
  drop_running_batch();
  registry_.close(code, fmt::format("the engine of rank {} failed: {}", host_.rank(), cause));
  closed_ = true;
  finished_ = true;
}

bool Progress::negotiate() {
  if (registry_.has_fresh()) {
    cast_votes();
    unsent_ = true;
  }
  unsent_ |= channel_.poll(
      [&](int peer, std::string_view message) { negotiator_.receive(peer, message); });
  if (!std::exchange(unsent_, false)) return false;
  send_messages();
  return true;
}

void Progress::cast_votes() {
  registry_.take_fresh(fresh_);
  const Arena* arena = host_.arena().get();
  for (const Operation* operation : fresh_) {
    Vote vote{.name = operation->name, .signature = operation->signature};
    if (vote.signature.collective == Collective::Allgather) {
      vote.extents.push_back({host_.rank(), operation->rows});
    } else if (vote.signature.collective == Collective::Allreduce && arena != nullptr) {
      vote.in_arena = arena->contains(operation->input, operation->input_bytes) &&
                      arena->contains(operation->output.data, operation->input_bytes);
    }
    negotiator_.vote(std::move(vote));
  }
}

void Progress::send_messages() {
  negotiator_.flush([&](int peer, std::string_view message) { channel_.send(peer, message); });
}

bool Progress::carry_out_log() {
  std::deque<Decision>& log = negotiator_.log();
  if (log.empty()) return false;

  if (const auto& closure = negotiator_.closure(); closure && !closure->failure.empty()) {
    // The failed rank will not take part in the batches that are still due.
    drop_running_batch();
    close(*closure);
  } else if (const auto* batch = std::get_if<Batch>(&log.front())) {
    return carry_out(*batch);
  } else if (const auto* rejection = std::get_if<Rejection>(&log.front())) {
    registry_.reject(rejection->name, Error(ErrorCode::Mismatch, rejection->message));
    log.pop_front();
  } else {
    close(*closure);
  }
  return true;
}

bool Progress::carry_out(const Batch& batch) {
  if (!task_) {
    registry_.find(batch.entries, running_);
    task_.emplace(backend_.run(batch, running_));
  }
  if (!task_->step()) return false;
  if (task_->done()) {
    task_.reset();
    registry_.end(running_);
    negotiator_.log().pop_front();
  }
  return true;
}

void Progress::close(const Closure& closure) {
  const std::string cause =
      closure.failure.empty()
          ? fmt::format("Roundel has been shut down by rank {}, which called shutdown() or exited",
                        closure.rank)
          : fmt::format("the engine of rank {} failed: {}", closure.rank, closure.failure);
  registry_.close(ErrorCode::Shutdown, cause);
  negotiator_.log().clear();
  closed_ = true;
  // After a failure, farewells may never come.
  if (!closure.failure.empty()) finished_ = true;
}

void Progress::drop_running_batch() {
  task_.reset();
  backend_.abandon();
}

}  // namespace roundel::detail
