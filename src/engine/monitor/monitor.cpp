#include "engine/monitor/monitor.hpp"

#include <algorithm>

#include "engine/monitor/pending_ops.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;

/// A crash loses at most this interval's events.
constexpr Time kTracePeriod = 50ms;
/// A tick that is this late shows that the process was suspended.
constexpr Time kShortestSuspension = 1s;
constexpr std::size_t kMaxHeldEvents = 4096;

Time period_for(const Config& config) {
  Time period = 1s;
  for (const Time limit :
       {config.deadlock_timeout, config.peer_timeout, config.stall_warning, config.stall_timeout}) {
    if (limit > 0ns) period = std::min(period, limit / 10);
  }
  return period;
}

}  // namespace

Monitor::Monitor(const Dependencies& parts, const Config& config, const Log& log)
    : host_(parts.host),
      negotiator_(parts.negotiator),
      registry_(parts.registry),
      config_(config),
      log_(log),
      period_(parts.bootstrap.minimum(period_for(config).count())),
      heartbeat_(parts.channel, host_, parts.tree, period_, config.peer_timeout),
      recorder_(host_),
      stall_inspector_(negotiator_, parts.tree.size(), config, log) {}

Time Monitor::period() const {
  return recorder_.tracing() ? std::min(period_, kTracePeriod) : period_;
}

std::optional<PeerFailure> Monitor::tick(bool stuck) {
  const Time now = steady_time();
  // After the last decision, the parent sends no more heartbeats and no reports of lost ranks.
  stuck_for_ = stuck && negotiator_.shutdown() ? stuck_for_ + heartbeat_.awake_time(now) : 0ns;
  if (config_.peer_timeout > 0ns && stuck_for_ >= config_.peer_timeout) {
    return PeerFailure{
        fmt::format("{}, and another rank then stopped answering", negotiator_.shutdown()->cause)};
  }
  if (auto peer_failure = heartbeat_.beat(now, negotiator_)) return peer_failure;
  report_stall(now);
  if (host_.rank() == 0) stall_inspector_.tick(now, longest_block(registry_, now));
  if (recorder_.tracing()) send_trace(false);
  return std::nullopt;
}

void Monitor::report_stall(Time now) {
  // Time spent suspended must not count as a stall, so restart the operations' clocks.
  if (now - std::exchange(last_tick_, now) > period_ + kShortestSuspension) resumed_at_ = now;
  const Time awake = now - resumed_at_;
  std::optional<StallNotice> stall_notice;
  if (config_.stall_timeout > 0ns && awake >= config_.stall_timeout)
    stall_notice = stall_notice_about(registry_, now, config_.stall_timeout);
  if (!stall_notice && config_.stall_warning > 0ns &&
      std::min(awake, now - last_stall_notice_) >= config_.stall_warning) {
    stall_notice = stall_notice_about(registry_, now, config_.stall_warning);
  }
  if (!stall_notice) return;
  stall_notice->age = std::min(stall_notice->age, awake);
  last_stall_notice_ = now;
  negotiator_.send_to_root(std::move(*stall_notice));
}

void Monitor::take(const StallQuery& query) {
  negotiator_.send_to_root(reply_to(query, registry_, host_.rank(), steady_time()));
}

void Monitor::take(const Tracing& tracing) {
  if (!tracing.on && recorder_.tracing()) send_trace(true);
  recorder_.set_tracing(tracing.on);
}

bool Monitor::take_root_messages() {
  std::deque<RootMessage>& root_messages = negotiator_.root_messages();
  if (root_messages.empty()) return false;
  for (; !root_messages.empty(); root_messages.pop_front()) {
    if (auto* stall_notice = std::get_if<StallNotice>(&root_messages.front())) {
      stall_inspector_.take(std::move(*stall_notice), steady_time());
    } else if (auto* reply = std::get_if<StallReply>(&root_messages.front())) {
      stall_inspector_.take(std::move(*reply));
    } else {
      write(std::get<Trace>(root_messages.front()));
    }
  }
  return true;
}

void Monitor::flush_recorder_if_full() {
  if (recorder_.event_count() > kMaxHeldEvents) send_trace(false);
}

void Monitor::trace_shutdown(const std::string& cause) {
  if (!recorder_.tracing()) return;
  registry_.for_each([&](Operation& operation) { recorder_.trace_failure(operation, cause); });
  negotiator_.send_to_root(Trace{host_.rank(), recorder_.take_events(), true});
  recorder_.set_tracing(false);
}

void Monitor::send_trace(bool last) {
  registry_.for_each([&](Operation& operation) { recorder_.trace_submission(operation); });
  if (recorder_.event_count() == 0 && !last) return;
  negotiator_.send_to_root(Trace{host_.rank(), recorder_.take_events(), last});
}

void Monitor::write(const Trace& trace) {
  try {
    if (timeline_) timeline_->write(trace);
  } catch (const Error& error) {
    log_.warning(fmt::format("{}; it ends here", error.what()));
    close_timeline();
    timeline_.reset();
  }
  if (!trace.last || --tracing_ranks_ > 0) return;
  timeline_.reset();
  timeline_is_open_ = false;
}

void Monitor::open_timeline(const std::string& path) {
  timeline_.emplace(path, host_.layout().size());
  tracing_ranks_ = host_.layout().size();
  timeline_is_open_ = negotiator_.append_decision(Tracing{true});
}

void Monitor::close_timeline() {
  if (timeline_) negotiator_.append_decision(Tracing{false});
}

}  // namespace roundel::detail
