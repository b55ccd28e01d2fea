#pragma once

#include <optional>
#include <string>
#include <vector>

#include "protocol/negotiator.hpp"
#include "transport/channel.hpp"

namespace roundel::detail {

/// Why the engine must stop, and the rank that went silent, or -1.
struct PeerFailure {
  std::string cause;
  int rank = -1;
};

/// Exchanges heartbeats with this rank's neighbours in the tree. Engines send them whatever their
/// programs do, so silence means that a whole process is stopped, dead or unreachable.
class Heartbeat {
 public:
  /// `period` is the same on all ranks.
  Heartbeat(Channel& channel, const Host& host, const Tree& tree, Time period, Time timeout);

  void hear(int peer);
  /// The parent's heartbeats also keep this host's clock in step with rank 0's.
  void hear(int peer, Time sent);
  /// Call at least once a period, after the channel was polled.
  std::optional<PeerFailure> beat(Time now, const Negotiator& negotiator);
  /// The time that this rank has been awake since the last beat.
  [[nodiscard]] Time awake_time(Time now) const;

 private:
  struct Neighbour {
    int rank;
    Time silence{};
    bool heard = false;
  };

  Channel& channel_;
  const Host& host_;
  int parent_;
  Time period_;
  Time timeout_;
  std::vector<Neighbour> neighbours_;
  Time last_beat_ = steady_time();
  Time last_sync_ = last_beat_;
};

}  // namespace roundel::detail
