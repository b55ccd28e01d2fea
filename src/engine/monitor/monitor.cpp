#include "engine/monitor/monitor.hpp"

#include <algorithm>

#include "engine/monitor/pending_ops.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;

/// A crash loses the events of at most this long.
constexpr Time kTracePeriod = 50ms;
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

Monitor::Monitor(const Parts& parts, const Config& config, const Log& log)
    : host_(parts.host),
      negotiator_(parts.negotiator),
      registry_(parts.registry),
      config_(config),
      log_(log),
      period_(parts.network.minimum(period_for(config).count())),
      pulse_(parts.channel, host_, parts.tree, period_, config.peer_timeout),
      recorder_(host_),
      inquest_(negotiator_, parts.tree.size(), config, log) {}

Time Monitor::period() const {
  return recorder_.tracing() ? std::min(period_, kTracePeriod) : period_;
}

std::optional<Loss> Monitor::tick(bool stuck) {
  const Time now = steady_time();
  // After the last decision no pulse comes from above, nor news of a lost rank.
  stuck_for_ = stuck && negotiator_.closure() ? stuck_for_ + pulse_.awake_time(now) : 0ns;
  if (config_.peer_timeout > 0ns && stuck_for_ >= config_.peer_timeout) {
    return Loss{
        fmt::format("{}, and another rank then stopped answering", negotiator_.closure()->cause)};
  }
  if (auto loss = pulse_.beat(now, negotiator_)) return loss;
  complain(now);
  if (host_.rank() == 0) inquest_.tick(now, longest_block(registry_, now));
  if (recorder_.tracing()) send_trace(false);
  return std::nullopt;
}

void Monitor::complain(Time now) {
  std::optional<Complaint> complaint;
  if (config_.stall_timeout > 0ns)
    complaint = complaint_about(registry_, now, config_.stall_timeout);
  if (!complaint && config_.stall_warning > 0ns && now - last_complaint_ >= config_.stall_warning) {
    complaint = complaint_about(registry_, now, config_.stall_warning);
  }
  if (!complaint) return;
  last_complaint_ = now;
  negotiator_.tell_root(std::move(*complaint));
}

void Monitor::take(const Inquiry& inquiry) {
  negotiator_.tell_root(answer_to(inquiry, registry_, host_.rank(), steady_time()));
}

void Monitor::take(const Tracing& tracing) {
  if (!tracing.on && recorder_.tracing()) send_trace(true);
  recorder_.set_tracing(tracing.on);
}

bool Monitor::take_notes() {
  std::deque<Note>& notes = negotiator_.notes();
  if (notes.empty()) return false;
  for (; !notes.empty(); notes.pop_front()) {
    if (auto* complaint = std::get_if<Complaint>(&notes.front())) {
      inquest_.take(std::move(*complaint), steady_time());
    } else if (auto* answer = std::get_if<Answer>(&notes.front())) {
      inquest_.take(std::move(*answer));
    } else {
      write(std::get<Trace>(notes.front()));
    }
  }
  return true;
}

void Monitor::relieve_recorder() {
  if (recorder_.event_count() > kMaxHeldEvents) send_trace(false);
}

void Monitor::trace_closure(const std::string& cause) {
  if (!recorder_.tracing()) return;
  registry_.for_each([&](Operation& operation) { recorder_.trace_failure(operation, cause); });
  negotiator_.tell_root(Trace{host_.rank(), recorder_.take_events(), true});
  recorder_.set_tracing(false);
}

void Monitor::send_trace(bool last) {
  registry_.for_each([&](Operation& operation) { recorder_.trace_submission(operation); });
  if (recorder_.event_count() == 0 && !last) return;
  negotiator_.tell_root(Trace{host_.rank(), recorder_.take_events(), last});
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
  timeline_is_open_ = negotiator_.decree(Tracing{true});
}

void Monitor::close_timeline() {
  if (timeline_) negotiator_.decree(Tracing{false});
}

}  // namespace roundel::detail
