#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>

#include "engine/driver.hpp"
#include "engine/monitor/time_account.hpp"
#include "transport/transport.hpp"
#include "util/config.hpp"
#include "util/process.hpp"

namespace roundel::detail {

/// One rank's engine. All ranks construct theirs together; any thread may call it.
class Runtime {
 public:
  Runtime(std::unique_ptr<Transport> transport, const Config& config,
          void (*on_device_open)() = nullptr);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime() { shut_down(); }

  [[nodiscard]] int rank() const { return host_.rank(); }
  [[nodiscard]] const Layout& placement() const { return transport_->placement(); }
  [[nodiscard]] bool transport_takes_threads() const { return transport_->takes_threads(); }

  [[nodiscard]] LazyDeviceContext& lazy_context();
  void submit(const OperationPtr& operation);
  /// Returns whether the operation has ended.
  bool wait(Operation& operation, std::chrono::nanoseconds timeout);

  /// Allocates from the arena if possible, and otherwise from the heap.
  std::shared_ptr<void> allocate(std::size_t bytes);
  /// Returns null if registered memory is unavailable or would gain nothing.
  std::shared_ptr<void> allocate_registered(std::size_t bytes, Device device);
  [[nodiscard]] bool in_arena(const void* data, std::size_t bytes) const;

  [[nodiscard]] Stats stats() const;
  void start_timeline(const std::string& path);
  void stop_timeline();

  /// Further calls do nothing.
  void shut_down(std::string_view reason = {});

 private:
  void refuse_if_forked() const;
  bool drive(Operation& operation, std::chrono::nanoseconds timeout);
  void report_time(std::optional<TimeReport> report);

  ForkDetector process_;
  std::unique_ptr<Transport> transport_;
  Log log_;
  Host host_;
  LazyDeviceContext lazy_context_;
  Registry registry_;
  Progress progress_;
  Driver driver_;
  /// Only under `roundelrun --summary`.
  std::optional<TimeAccount> time_account_;
  std::atomic<bool> warned_of_arena_{false};
  std::mutex timeline_mutex_;
  std::once_flag shutdown_;
};

}  // namespace roundel::detail
