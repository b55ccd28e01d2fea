// The one engine of a process, which all adapters share.

#include <mutex>

#include "core/fail.hpp"
#include "engine/runtime.hpp"
#include "roundel/roundel.hpp"
#include "transport/mpi_network.hpp"
#include "transport/mpi_session.hpp"

namespace roundel {
namespace {

struct Current {
  /// Held throughout init() and shutdown(), which wait for other ranks.
  std::mutex transition;
  std::mutex access;
  std::shared_ptr<detail::Runtime> runtime;

  std::shared_ptr<detail::Runtime> get() {
    const std::lock_guard lock(access);
    return runtime;
  }
  std::shared_ptr<detail::Runtime> replace(std::shared_ptr<detail::Runtime> next) {
    const std::lock_guard lock(access);
    return std::exchange(runtime, std::move(next));
  }
};

// Never destroyed, since exit handlers use it.
Current& current() {
  static auto& instance = *new Current;
  return instance;
}

std::shared_ptr<detail::Runtime> start() {
  // MPI comes first: a rank that failed before it would leave the others waiting in MPI_Init.
  detail::start_mpi(shutdown);
  const auto config = detail::Config::from_environment();
  // A forked child has no background thread to join, so it must not run the destructor.
  return {new detail::Runtime(detail::mpi_network(), config),
          [process = detail::ProcessMark()](detail::Runtime* runtime) {
            if (!process.forked()) delete runtime;
          }};
}

}  // namespace

Engine init() {
  const std::lock_guard lock(current().transition);
  if (!is_initialized()) current().replace(start());
  return engine();
}

Engine engine() {
  auto runtime = current().get();
  if (!runtime) {
    detail::fail(ErrorCode::NotInitialized, "Roundel has not been initialized: call init() first");
  }
  return Engine(std::move(runtime));
}

bool is_initialized() noexcept { return current().get() != nullptr; }

void shutdown() {
  const std::lock_guard lock(current().transition);
  if (const auto runtime = current().replace(nullptr)) runtime->shut_down();
}

std::string_view version() noexcept { return ROUNDEL_VERSION; }

}  // namespace roundel
