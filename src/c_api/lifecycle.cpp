// The one engine of a process, which all adapters share.

#include "c_api/lifecycle.hpp"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <mutex>

#include "engine/make_operation.hpp"
#include "engine/runtime.hpp"
#include "roundel/sparse/context.hpp"
#include "status/status_event.hpp"
#include "transport/mpi/mpi_session.hpp"
#include "transport/mpi/mpi_start.hpp"
#include "transport/mpi/mpi_transport.hpp"
#include "util/fail.hpp"
#include "util/periodic_warning.hpp"

namespace roundel {
namespace {

struct ProcessState {
  /// Held throughout init() and shutdown(), which wait for other ranks.
  std::mutex transition;
  detail::SpinLock access;
  std::shared_ptr<detail::Runtime> runtime;
  std::optional<sparse::Context> tables;
  std::atomic<bool> serves_others_at_exit{false};
  detail::Time warning_period{};

  std::shared_ptr<detail::Runtime> get() {
    const std::lock_guard lock(access);
    return runtime;
  }
  std::shared_ptr<detail::Runtime> replace(std::shared_ptr<detail::Runtime> next) {
    const std::lock_guard lock(access);
    tables.reset();
    if (next) tables.emplace(Engine(next));
    return std::exchange(runtime, std::move(next));
  }
};

// Never destroyed, since exit handlers use it.
ProcessState& current() {
  static auto& instance = []() -> ProcessState& {
    // Hold the lock across fork(), or the child could inherit it from a thread that does not exist
    // there.
    const auto unlock = [] { current().access.unlock(); };
    pthread_atfork([] { current().access.lock(); }, unlock, unlock);
    return *new ProcessState;
  }();
  return instance;
}

[[noreturn]] void fail_before_init() {
  if (const auto parent = detail::parent_rank(); parent && parent->processes > 1) {
    detail::fail(ErrorCode::NotInitialized, "{}", detail::describe_child_of(*parent));
  }
  detail::fail(ErrorCode::NotInitialized, "Roundel has not been initialized: call init() first");
}

void finish_exit(int status) {
  const auto runtime = current().get();
  if (runtime && status == 0 && detail::is_exiting()) {
    const detail::PeriodicWarning periodic_warning(current().warning_period, detail::kWaitAtExit);
    const detail::OperationPtr exit = detail::make_exit();
    try {
      runtime->submit(exit);
      runtime->wait(*exit, std::chrono::nanoseconds::max());
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): who stopped the engines reports why
    }
  }
  shutdown();
}

/// Registers an exit handler that stops the engine. Handlers run in reverse order, so it runs
/// before those of the plugin, which tear down the GPU.
void shut_down_before_the_device() {
  static const detail::ForkDetector process;
  const auto handler = [](int status, void* /*argument*/) {
    if (!process.forked()) finish_exit(status);
  };
  on_exit(handler, nullptr);
}

std::shared_ptr<detail::Runtime> start(const InitOptions& options,
                                       const std::optional<detail::Rendezvous>& offered) {
  if (options.mpi_comm && !detail::mpi_is_running()) {
    detail::refuse("init: a communicator was given, but MPI has not been started");
  }
  // MPI comes first: a rank that failed before it would leave the others waiting in MPI_Init.
  detail::Config config;
  std::exception_ptr bad_setting;
  try {
    config = detail::Config::from_environment();
  } catch (const Error&) {
    bad_setting = std::current_exception();
  }
  current().warning_period = config.stall_warning;
  const detail::PeriodicWarning periodic_warning(config.stall_warning,
                                                 "in init() for the other ranks to call it");
  detail::start_mpi(finish_exit, config, offered);
  if (bad_setting) std::rethrow_exception(bad_setting);
  if (!options.mpi_comm && options.ranks.empty()) detail::require_all_processes();
  // A forked child has no background thread to join, so it must not run the destructor.
  return {new detail::Runtime(detail::mpi_transport(options.mpi_comm, options.ranks), config,
                              shut_down_before_the_device),
          [process = detail::ForkDetector()](detail::Runtime* runtime) {
            if (!process.forked()) delete runtime;
          }};
}

}  // namespace

Engine detail::init(const InitOptions& options, const std::optional<Rendezvous>& offered) {
  const std::lock_guard lock(current().transition);
  if (is_initialized()) return engine();
  current().replace(start(options, offered));
  Engine started = engine();
  // A rank's child that runs alone stays marked as a child, so it never reports to the launcher.
  if (!parent_rank() || started.size() > 1) {
    announce_to_children({started.rank(), started.size(), started.local_rank(),
                          started.local_size(), started.cross_rank(), started.cross_size(),
                          mpi().size(mpi().world())});
  }
  return started;
}

void detail::serve_others_at_exit() { current().serves_others_at_exit = true; }

bool detail::is_exiting() { return current().serves_others_at_exit; }

void detail::stop_and_exit(int status) { end_mpi_and_exit(status); }

Engine init(const InitOptions& options) { return detail::init(options, std::nullopt); }

Engine engine() {
  auto runtime = current().get();
  if (!runtime) fail_before_init();
  return Engine(std::move(runtime));
}

sparse::Context sparse::context() {
  const std::lock_guard lock(current().access);
  if (!current().tables) fail_before_init();
  return *current().tables;
}

bool is_initialized() noexcept { return current().get() != nullptr; }

void shutdown(std::string_view reason) {
  const std::lock_guard lock(current().transition);
  if (!reason.empty()) detail::report_status(detail::EventType::ShutdownReason, 0, reason);
  if (const auto runtime = current().replace(nullptr)) runtime->shut_down(reason);
}

std::string_view version() noexcept { return ROUNDEL_VERSION; }

}  // namespace roundel
