#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/eager_collectives.hpp"
#include "engine/executor.hpp"
#include "engine/monitor/monitor.hpp"
#include "engine/operations/registry.hpp"
#include "protocol/negotiator.hpp"
#include "transport/channel.hpp"
#include "transport/network.hpp"
#include "util/config.hpp"

namespace roundel::detail {

/// Connects the protocol to the transports. It announces submitted operations, forwards control
/// messages, and runs the decisions in the log. It never blocks, and one thread at a time may call
/// it.
class Progress {
 public:
  Progress(Bootstrap& bootstrap, Network& network, const Host& host, Registry& registry,
           const LazyDeviceContext& lazy_context, const Config& config, const Log& log);

  /// Does a bounded amount of work. Returns false if it found nothing to do.
  bool advance() noexcept;

  /// Asks all ranks to shut down. `reason` says what this rank did, such as "raised KeyError".
  void leave(std::string_view reason);
  /// Fails every operation, and notifies the other ranks if it still can.
  void abort(ErrorCode code, const std::string& cause, int origin_rank) noexcept;
  /// Returns the monitor for a change that the next advance() must send to other ranks.
  Monitor& change_monitor() {
    unsent_ = true;
    return monitor_;
  }

  // Any thread may call these.
  [[nodiscard]] const Monitor& monitor() const { return monitor_; }
  /// Makes the next advance() tick the monitor.
  void request_tick() { tick_due_ = true; }
  [[nodiscard]] bool tick_due() const { return tick_due_.load(std::memory_order_relaxed); }
  /// Whether the engine has ended, and has no more duties to other ranks.
  [[nodiscard]] bool finished() const { return finished_; }
  /// Whether something may happen that does not trigger the notifier.
  [[nodiscard]] bool must_poll() const {
    return channel_.uses_network() || (works_elsewhere() && !registry_.empty()) || device_.busy();
  }
  /// Whether a network or a GPU works in parallel with this host's cores.
  [[nodiscard]] bool works_elsewhere() const { return host_.spans_hosts() || device_.in_use(); }

 private:
  bool negotiate();
  bool tick();
  void take_submissions();
  void announce(const Operation& operation);
  bool advance_eager();
  bool decline_offers();
  void end_offer(bool has_matched);
  void send_messages();
  bool carry_out_log();
  bool carry_out(const Batch& batch);
  bool wind_down(const Shutdown& shutdown);
  void reject(const Rejection& rejection);
  [[nodiscard]] bool takes_part(std::string_view key, const std::vector<int>& absent);
  void close(const Shutdown& shutdown);
  void fail_engine(ErrorCode code, std::string_view reason) noexcept;
  void fail_operations(const Shutdown& shutdown);

  const Bootstrap& bootstrap_;
  const Host& host_;
  Registry& registry_;
  const Log& log_;
  Tree tree_;
  Negotiator negotiator_;
  Channel channel_;
  EagerSlots eager_slots_;
  EagerCollectives eager_;
  DeviceBackend device_;
  Executor executor_;
  Monitor monitor_;

  std::vector<Operation*> fresh_;
  /// The operation that this rank has offered, and has not announced.
  Operation* offered_ = nullptr;
  /// Later operations of all ranks. They are announced in order once the offer has an outcome.
  std::vector<Operation*> held_;
  /// Whether the previous advance() found an eager round in which this rank cannot take part.
  bool may_decline_ = false;
  /// The batch at the front of the log, once it has started.
  std::vector<Operation*> running_;
  std::optional<Task> task_;
  /// Whether the task has advanced since the last tick.
  bool task_moved_ = false;
  bool unsent_ = false;
  std::atomic<bool> tick_due_{false};
  std::atomic<bool> finished_{false};
};

}  // namespace roundel::detail
