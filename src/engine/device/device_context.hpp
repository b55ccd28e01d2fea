#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "roundel/backend.h"
#include "roundel/tensor.hpp"
#include "util/config.hpp"
#include "util/process.hpp"

namespace roundel::detail {

/// This rank's GPU, opened through the plugin. Tensors that were allocated on it keep it open.
class DeviceContext : public std::enable_shared_from_this<DeviceContext> {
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

  /// Throws if the plugin gives no such memory.
  std::shared_ptr<void> allocate_registered(std::size_t bytes);
  /// Whether `data` is the start of a block from allocate_registered().
  [[nodiscard]] bool is_registered(const void* data) const;

  /// Prepares the calling thread to call the program's allocator. If this fails, later calls report
  /// it.
  void prepare_thread() const;

  // Only the thread that runs Progress may call these.
  /// Returns the number of jobs started, this one included.
  std::uint64_t start(const roundel_job& job);
  Counts poll();
  void abort();

 private:
  friend class StreamDependency;

  void check(roundel_status status) const;

  roundel_backend plugin_;
  int index_;
  /// A forked child has neither the plugin's threads nor the device.
  ForkDetector process_;
  roundel_card* handle_ = nullptr;
  roundel_token identity_{};
  std::uint64_t started_ = 0;
  /// How many jobs had finished at the last poll().
  std::atomic<std::uint64_t> finished_{0};
  std::atomic<bool> aborted_{false};
  mutable std::mutex registered_mutex_;
  std::set<const void*> registered_;
};

/// Opens the DeviceContext when the first tensor on a GPU is submitted. Any thread may call it.
class LazyDeviceContext {
 public:
  /// `on_open` is called once the GPU is open.
  LazyDeviceContext(Config config, void (*on_open)())
      : config_(std::move(config)), on_open_(on_open) {}

  [[nodiscard]] const Config& config() const { return config_; }
  std::shared_ptr<DeviceContext> open(Device device);
  /// Null until open() has succeeded.
  [[nodiscard]] DeviceContext* get() const { return opened_.load(std::memory_order_acquire); }

 private:
  Config config_;
  void (*on_open_)();
  std::mutex mutex_;
  std::shared_ptr<DeviceContext> device_context_;
  std::atomic<DeviceContext*> opened_{nullptr};
};

/// Orders one operation after the stream that produced its inputs, and before the streams that use
/// its outputs.
class StreamDependency {
 public:
  /// The operation will run after what is in the device's stream now.
  StreamDependency(std::shared_ptr<DeviceContext> device_context, Device device);
  StreamDependency(const StreamDependency&) = delete;
  StreamDependency& operator=(const StreamDependency&) = delete;
  ~StreamDependency();

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const std::shared_ptr<DeviceContext>& context() const { return device_context_; }
  /// Allocates from the device's allocator if it has one, and otherwise from the plugin's pool.
  Tensor allocate(DType dtype, std::vector<std::int64_t> shape);
  /// Makes a result of allocate_from_caller() an output. The operation then also waits for the
  /// stream that allocated it.
  Tensor adopt(Tensor allocated);
  [[nodiscard]] bool has_used_pool() const { return consumer_ != nullptr; }
  std::vector<roundel_mark*> hand_over_marks() { return std::exchange(marks_, {}); }
  /// The operation is complete on the device once this many jobs have finished.
  void set_jobs(std::uint64_t jobs) { jobs_ = jobs; }

  // Call these only after the operation has ended.
  void make_wait(void* stream) const;
  /// Whether the device has stopped accessing the tensors.
  [[nodiscard]] bool settled() const {
    return device_context_->finished_ >= jobs_ || device_context_->aborted_;
  }

 private:
  /// The stream that waited last. Outputs that the engine allocated are freed in its order.
  struct Consumer {
    std::mutex mutex;
    std::optional<void*> stream;
  };

  void run_after(void* stream);

  std::shared_ptr<DeviceContext> device_context_;
  Device device_;
  std::vector<roundel_mark*> marks_;
  std::uint64_t jobs_ = 0;
  std::shared_ptr<Consumer> consumer_;
};

}  // namespace roundel::detail
