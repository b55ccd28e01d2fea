#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "roundel/backend.h"
#include "roundel/tensor.hpp"
#include "util/config.hpp"
#include "util/process.hpp"

namespace roundel::detail {

/// This rank's device, behind its plugin. Tensors that were allocated on it keep it open.
class DeviceContext {
 public:
  struct Counts {
    std::uint64_t enqueued = 0;
    std::uint64_t finished = 0;
  };

  DeviceContext(const Config& config, int index);
  DeviceContext(const DeviceContext&) = delete;
  DeviceContext& operator=(const DeviceContext&) = delete;
  ~DeviceContext();

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const roundel_token& identity() const { return identity_; }

  // For the thread that drives.
  /// Gives the number of jobs started, this one included.
  std::uint64_t start(const roundel_job& job);
  Counts poll();
  void abort();

 private:
  friend class StreamDependency;

  void check(roundel_status status) const;

  const roundel_backend& plugin_;
  int index_;
  /// A forked child has neither the plugin's threads nor the device.
  ProcessMark process_;
  roundel_card* handle_ = nullptr;
  roundel_token identity_{};
  std::uint64_t started_ = 0;
  /// As of the last poll().
  std::atomic<std::uint64_t> finished_{0};
  std::atomic<bool> aborted_{false};
};

/// Opens the GPU when the first tensor on it arrives. Any thread may call it.
class LazyDeviceContext {
 public:
  /// `on_open` is called once the GPU is open.
  LazyDeviceContext(Config config, void (*on_open)()) : config_(std::move(config)), on_open_(on_open) {}

  std::shared_ptr<DeviceContext> open(Device device);
  /// Null until then.
  [[nodiscard]] DeviceContext* get() const { return opened_.load(std::memory_order_acquire); }

 private:
  Config config_;
  void (*on_open_)();
  std::mutex mutex_;
  std::shared_ptr<DeviceContext> device_context_;
  std::atomic<DeviceContext*> opened_{nullptr};
};

/// Ties one operation to the program's streams.
class StreamDependency {
 public:
  /// The operation will run after what is in the device's stream now.
  StreamDependency(std::shared_ptr<DeviceContext> device_context, Device device);
  StreamDependency(const StreamDependency&) = delete;
  StreamDependency& operator=(const StreamDependency&) = delete;
  ~StreamDependency();

  [[nodiscard]] Device device() const { return device_; }
  Tensor allocate(DType dtype, std::vector<std::int64_t> shape);
  [[nodiscard]] bool has_allocated() const { return consumer_ != nullptr; }
  roundel_mark* hand_over_mark() { return std::exchange(mark_, nullptr); }
  /// The operation is done when the device has finished so many jobs.
  void set_jobs(std::uint64_t jobs) { jobs_ = jobs; }

  // Once the operation has ended.
  void make_wait(void* stream) const;
  /// Whether the device touches the tensors no more.
  [[nodiscard]] bool settled() const { return device_context_->finished_ >= jobs_ || device_context_->aborted_; }

 private:
  /// The stream that was last made to wait, after whose work the allocated outputs are freed.
  struct Consumer {
    std::mutex mutex;
    std::optional<void*> stream;
  };

  std::shared_ptr<DeviceContext> device_context_;
  Device device_;
  roundel_mark* mark_ = nullptr;
  std::uint64_t jobs_ = 0;
  std::shared_ptr<Consumer> consumer_;
};

}  // namespace roundel::detail
