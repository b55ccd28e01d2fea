#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/network.hpp"
#include "transport/shm/host.hpp"
#include "transport/shm/pipe.hpp"

namespace roundel::detail {

/// Carries control messages, in order, between a rank and its neighbours in the tree: through
/// shared memory inside a host, and over the network otherwise.
class Channel {
 public:
  /// `parent` is negative on the root.
  Channel(Network& network, const Host& host, int parent, std::span<const int> children);

  /// The message must not be empty, or start with byte 255.
  void send(int peer, std::string_view message);

  /// Sends a heartbeat with the sender's time. It does not wake the peer.
  void send_heartbeat(int peer, Time time);

  /// Sends queued messages, and calls `on_message(peer, message)` or `on_heartbeat(peer, time)` for
  /// each one that has arrived. Returns whether anything but heartbeats moved.
  bool poll(auto&& on_message, auto&& on_heartbeat) {
    bool moved = false;
    const auto deliver = [&](int peer, std::string_view message) {
      if (message.front() == kHeartbeatMark) return on_heartbeat(peer, time_of_heartbeat(message));
      moved = true;
      on_message(peer, message);
    };
    for (Link& link : links_) {
      moved |= write(link);
      if (!read(link)) continue;
      for (std::string_view message; link.reader.next(message);) deliver(link.peer, message);
      moved |= link.reader.has_part();
    }
    for (int peer = 0; uses_network_ && network_.fetch(peer, fetched_);) deliver(peer, fetched_);
    return moved;
  }

  [[nodiscard]] bool flushed() const;
  /// Network messages cannot wake a sleeping rank, so a rank for which this is true must poll.
  [[nodiscard]] bool uses_network() const { return uses_network_; }

 private:
  struct Link {
    int peer;
    PipeWriter writer;
    PipeReader reader;
    Notifier* notifier;
  };

  static constexpr char kHeartbeatMark = '\xff';

  static Time time_of_heartbeat(std::string_view heartbeat);
  static bool write(Link& link);
  static bool read(Link& link);
  /// Returns the link that must now be flushed, or null for a peer on another host.
  Link* queue(int peer, std::string_view message);

  Network& network_;
  std::vector<Link> links_;
  bool uses_network_ = false;
  std::string fetched_;
};

}  // namespace roundel::detail
