#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "engine/monitor/heartbeat.hpp"
#include "engine/monitor/recorder.hpp"
#include "engine/monitor/timeline.hpp"
#include "protocol/stall_inspector.hpp"
#include "util/config.hpp"

namespace roundel::detail {

/// The part of Progress that watches the job and moves no tensor: heartbeats, stalls and the
/// timeline.
class Monitor {
 public:
  struct Dependencies {
    Bootstrap& bootstrap;
    const Host& host;
    const Tree& tree;
    Channel& channel;
    Negotiator& negotiator;
    Registry& registry;
  };

  /// All ranks construct theirs together.
  Monitor(const Dependencies& parts, const Config& config, const Log& log);

  // Any thread may call these.
  /// How often tick() is due.
  [[nodiscard]] Time period() const;
  [[nodiscard]] bool timeline_is_open() const { return timeline_is_open_; }
  [[nodiscard]] Stats stats() const { return recorder_.stats(); }

  Heartbeat& heartbeat() { return heartbeat_; }
  Recorder& recorder() { return recorder_; }

  /// `stuck` says that a batch is due and has not moved since the last tick.
  std::optional<PeerFailure> tick(bool stuck);
  void take(const StallQuery& query);
  void take(const Tracing& tracing);
  /// On rank 0, handles the messages that ranks have sent to it. Returns whether there were any.
  bool take_root_messages();
  /// Sends the recorded events to rank 0 if many have accumulated.
  void flush_recorder_if_full();
  /// Call this before the shutdown fails the operations in flight.
  void trace_shutdown(const std::string& cause);

  // Only rank 0 calls these.
  void open_timeline(const std::string& path);
  void close_timeline();

 private:
  void report_stall(Time now);
  void send_trace(bool last);
  void write(const Trace& trace);

  const Host& host_;
  Negotiator& negotiator_;
  Registry& registry_;
  Config config_;
  const Log& log_;
  Time period_;
  Heartbeat heartbeat_;
  Recorder recorder_;
  StallInspector stall_inspector_;
  Time last_stall_notice_{};
  Time stuck_for_{};
  Time last_tick_ = steady_time();
  /// When the process last resumed after a suspension.
  Time resumed_at_{};
  std::optional<Timeline> timeline_;
  /// How many ranks have yet to send their last events.
  int tracing_ranks_ = 0;
  std::atomic<bool> timeline_is_open_{false};
};

}  // namespace roundel::detail
