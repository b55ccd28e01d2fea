#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <boost/container/small_vector.hpp>

#include "engine/device/device_context.hpp"
#include "engine/operations/process_set.hpp"
#include "protocol/keys.hpp"
#include "protocol/messages.hpp"
#include "util/heap.hpp"
#include "util/names.hpp"

namespace roundel::detail {

/// Measures how long a thread has been waiting. Consecutive timed waits count as one, unless the
/// thread spends more than a third of its time between them.
class WaitTimer {
 public:
  void begin_wait(Time now) {
    if (now > until_.load(std::memory_order_relaxed)) since_.store(now, std::memory_order_relaxed);
    until_.store(Time::max(), std::memory_order_release);
  }
  void time_out(Time start, Time now) { until_.store(now + (now - start) / 2); }

  /// Returns how long the wait has lasted, or nothing if no thread is waiting.
  [[nodiscard]] std::optional<Time> blocked(Time now) const {
    if (now > until_.load(std::memory_order_acquire)) return std::nullopt;
    return std::max(now - since_.load(std::memory_order_relaxed), Time::zero());
  }

 private:
  std::atomic<Time> since_{};
  std::atomic<Time> until_{};
};

/// One collective on a tensor or a group. From submission until `ended`, only the engine touches
/// it.
struct Operation {
  struct Input {
    const std::byte* data = nullptr;
    std::size_t bytes = 0;
    std::shared_ptr<void> owner{};
  };

  /// Holds the user's name until the registry turns it into the key.
  std::string key;
  Signature signature;
  /// Null for the process set of all ranks.
  std::shared_ptr<const Members> members;
  boost::container::small_vector<Input, 1> inputs;
  boost::container::small_vector<Tensor, 1> outputs;
  /// Null if the tensors are in host memory.
  std::unique_ptr<StreamDependency> dependency;
  /// For allgather and alltoall, whose outputs' lengths are known only with the decision.
  bool allocates_outputs = false;
  /// This rank's row counts; see Extent. When an alltoall ends, the rows received from each member.
  boost::container::small_vector<std::int64_t, 2> rows;

  /// When it was submitted, on this host's clock.
  Time submitted{};
  /// When the last rank submitted it, on this host's clock. Set once the operation has run.
  Arrival last;
  WaitTimer wait_timer;
  /// Only TimeAccount touches it: how long threads have been blocked on the operation.
  Time blocked{};
  /// Whether its submission has been recorded for the timeline.
  bool traced = false;
  /// A collective of another kind under the same key, which is negotiated when this one has ended.
  std::shared_ptr<Operation> successor;

  std::optional<Error> error;
  /// Setting this publishes `outputs`, `rows` and `error` to other threads.
  std::atomic<bool> ended{false};

  [[nodiscard]] const Action& action() const { return signature.action; }
  [[nodiscard]] OpInfo op_info() const { return {key, action().collective}; }
  /// Whether it is a receive that was posted in advance and may never be needed; see
  /// kMessagePrefix.
  [[nodiscard]] bool is_spare_receive() const {
    return allocates_outputs && name_of(key).starts_with(kMessagePrefix);
  }
  [[nodiscard]] Device device() const { return dependency ? dependency->device() : Device{}; }
  /// Allocates an output on the inputs' device.
  [[nodiscard]] Tensor allocate(DType dtype, std::vector<std::int64_t> shape) const {
    // Freed outputs up to this size are kept for reuse, since faulting in new pages takes longer
    // than the collective.
    constexpr std::size_t kLargestKeptOutput = 256 * kMiB;
    return dependency ? dependency->allocate(dtype, std::move(shape))
                      : tensor_on_heap(dtype, std::move(shape), kLargestKeptOutput);
  }
};

using OperationPtr = std::shared_ptr<Operation>;

}  // namespace roundel::detail
