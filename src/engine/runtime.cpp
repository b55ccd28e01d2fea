#include "engine/runtime.hpp"

#include "os/environment.hpp"
#include "status/status_event.hpp"
#include "util/fail.hpp"
#include "util/heap.hpp"

namespace roundel::detail {
namespace {

constexpr std::chrono::seconds kShutdownTimeout{30};
/// Time is reported periodically, since a rank that is killed cannot report at the end.
constexpr std::chrono::milliseconds kReportPeriod{500};
constexpr std::string_view kPlainExit =
    "called shutdown() or exited. Ranks that take different numbers of steps must end with join()";

}  // namespace

Runtime::Runtime(std::unique_ptr<Transport> transport, const Config& config,
                 void (*on_device_open)())
    : transport_(std::move(transport)),
      log_(config.log_level, transport_->rank(), config.log_time),
      host_(*transport_, config, log_),
      lazy_context_(config, on_device_open),
      progress_(*transport_, *transport_, host_, registry_, lazy_context_, config, log_),
      driver_(progress_, registry_, host_) {
  log_.info(fmt::format("started: {} ranks on {} hosts, {} sharing this rank's memory, {} kernels",
                        placement().size(), placement().host_count(), host_.local_size(),
                        instruction_sets().back().name));
  if (!variable(kSummaryVariable).empty())
    time_account_.emplace(rank(), placement().size(), steady_time());
  try {
    if (!config.timeline.empty()) start_timeline(config.timeline);
  } catch (const Error& error) {
    shut_down(fmt::format("failed to start: {}", error.what()));
    throw;
  }
}

void Runtime::refuse_if_forked() const {
  if (process_.forked()) refuse("collectives cannot run in a process that was forked from a rank");
}

LazyDeviceContext& Runtime::lazy_context() {
  refuse_if_forked();
  return lazy_context_;
}

void Runtime::submit(const OperationPtr& operation) {
  refuse_if_forked();
  registry_.add(operation);
  driver_.notify_submission();
  if (time_account_) time_account_->note_submission(operation->submitted);
}

bool Runtime::wait(Operation& operation, std::chrono::nanoseconds timeout) {
  // After a fork, a thread that is gone may hold the account's lock.
  if (!time_account_ || process_.forked()) return drive(operation, timeout);
  const Time begin = steady_time();
  const bool has_ended = drive(operation, timeout);
  const Time end = steady_time();
  time_account_->note_wait(operation, has_ended, begin, end);
  report_time(time_account_->take_report(end, kReportPeriod));
  return has_ended;
}

bool Runtime::drive(Operation& operation, std::chrono::nanoseconds timeout) {
  if (operation.ended.load(std::memory_order_acquire)) return true;
  refuse_if_forked();
  driver_.drive(operation, timeout);
  return operation.ended.load(std::memory_order_acquire);
}

std::shared_ptr<void> Runtime::allocate(std::size_t bytes) {
  if (process_.forked()) return allocate_on_heap(bytes);
  std::string problem = host_.arena_problem();
  try {
    if (host_.arena()) return host_.arena()->allocate(bytes);
  } catch (const Error& error) {
    problem = error.what();
  }
  std::shared_ptr<void> memory = allocate_on_heap(bytes);
  if (!problem.empty() && !warned_of_arena_.exchange(true)) {
    log_.warning(fmt::format(
        "no room in the arena: {}. Such tensors get ordinary memory, and are reduced more slowly",
        problem));
  }
  return memory;
}

std::shared_ptr<void> Runtime::allocate_registered(std::size_t bytes, Device device) {
  if (device.type != DeviceType::Cuda) refuse("only memory on a GPU can be registered");
  const Config& config = lazy_context().config();
  // Reproducible mode passes all data through the fusion buffer, so registering gains nothing.
  if (!config.register_buckets || config.reproducible || placement().size() == 1 || bytes == 0)
    return nullptr;
  const std::shared_ptr<DeviceContext> context = lazy_context_.open(device);
  try {
    return context->allocate_registered(bytes);
  } catch (const Error& error) {
    log_.info(fmt::format("a bucket gets no registered memory: {}", error.what()));
    return nullptr;
  }
}

bool Runtime::in_arena(const void* data, std::size_t bytes) const {
  return host_.arena() && host_.arena()->contains(data, bytes);
}

Stats Runtime::stats() const {
  refuse_if_forked();
  return progress_.monitor().stats();
}

void Runtime::start_timeline(const std::string& path) {
  refuse_if_forked();
  if (rank() != 0) return;
  const std::lock_guard lock(timeline_mutex_);
  driver_.close_timeline();
  driver_.open_timeline(path);
}

void Runtime::stop_timeline() {
  refuse_if_forked();
  if (rank() != 0) return;
  const std::lock_guard lock(timeline_mutex_);
  driver_.close_timeline();
}

void Runtime::report_time(std::optional<TimeReport> report) {
  if (!report) return;
  if (report->awaited_rank >= 0)
    report->awaited_rank = transport_->launcher_rank(report->awaited_rank);
  report_status(EventType::TimeSpent, 0, report->encode());
}

void Runtime::shut_down(std::string_view reason) {
  if (process_.forked()) return;
  std::call_once(shutdown_, [&] {
    if (time_account_) report_time(time_account_->take_report(steady_time(), {}));
    if (driver_.shut_down(reason.empty() ? kPlainExit : reason, kShutdownTimeout)) return;
    log_.error(fmt::format("shutdown got no answer from the other ranks within {} s",
                           kShutdownTimeout.count()));
  });
}

}  // namespace roundel::detail
