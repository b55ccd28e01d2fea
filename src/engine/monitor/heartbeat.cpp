#include "engine/monitor/heartbeat.hpp"

#include <algorithm>

namespace roundel::detail {
namespace {

/// Two hosts' clocks drift apart by less than one part in this many.
constexpr int kDrift = 10'000;

}  // namespace

Heartbeat::Heartbeat(Channel& channel, const Host& host, const Tree& tree, Time period,
                     Time timeout)
    : channel_(channel),
      host_(host),
      parent_(tree.parent(host.rank())),
      period_(period),
      timeout_(timeout) {
  if (parent_ != Tree::kNoParent) neighbours_.push_back({parent_});
  for (const int child : tree.children(host.rank())) neighbours_.push_back({child});
}

void Heartbeat::hear(int peer) {
  for (Neighbour& neighbour : neighbours_) neighbour.heard |= neighbour.rank == peer;
}

void Heartbeat::hear(int peer, Time sent) {
  hear(peer);
  if (peer != parent_ || host_.local_rank() != 0) return;
  // A heartbeat arrives after an unknown delay, so the largest offset seen is the best estimate.
  const Time now = steady_time();
  const Time drift = (now - std::exchange(last_sync_, now)) / kDrift;
  host_.set_clock_offset(std::max(sent - now, host_.clock_offset() - drift));
}

// Time during which the whole job was suspended must not count as a neighbour's silence.
Time Heartbeat::awake_time(Time now) const { return std::min(now - last_beat_, 2 * period_); }

std::optional<PeerFailure> Heartbeat::beat(Time now, const Negotiator& negotiator) {
  const Time elapsed = awake_time(now);
  last_beat_ = now;
  for (Neighbour& neighbour : neighbours_) {
    if (negotiator.sends_to(neighbour.rank))
      channel_.send_heartbeat(neighbour.rank, now + host_.clock_offset());
    const bool silent =
        !std::exchange(neighbour.heard, false) && negotiator.receives_from(neighbour.rank);
    neighbour.silence = silent ? neighbour.silence + elapsed : Time::zero();
    // Heartbeats are checked only once a period, and all ranks must learn of a failure within the
    // timeout.
    if (timeout_ == Time::zero() || neighbour.silence < timeout_ - 3 * period_) continue;
    return PeerFailure{
        fmt::format("rank {} is frozen, dead or cut off: rank {} has heard nothing from it for {} "
                    "(ROUNDEL_PEER_TIMEOUT_SECONDS)",
                    neighbour.rank, host_.rank(), format_time(neighbour.silence)),
        neighbour.rank};
  }
  return std::nullopt;
}

}  // namespace roundel::detail
