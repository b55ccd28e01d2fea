#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/host.hpp"
#include "transport/network.hpp"
#include "transport/pipe.hpp"

namespace roundel::detail {

/// Carries control messages, in order, between a rank and its neighbours in the tree: through
/// shared memory inside a host, and over the network otherwise.
class Channel {
 public:
  /// `parent` is negative on the root.
  Channel(Network& network, const Host& host, int parent, std::span<const int> children);

  void send(int peer, std::string_view message);

  /// Sends on what had to wait, and calls `deliver(peer, message)` for all that has arrived.
  /// Returns whether anything moved.
  bool poll(auto&& deliver) {
    bool moved = false;
    for (Link& link : links_) {
      if (!pump(link)) continue;
      moved = true;
      for (std::string_view message; link.reader.next(message);) deliver(link.peer, message);
    }
    for (int peer = 0; uses_network_ && network_.fetch(peer, fetched_); moved = true) {
      deliver(peer, std::string_view(fetched_));
    }
    return moved;
  }

  [[nodiscard]] bool flushed() const;
  /// Messages from other hosts ring no doorbell, so such a rank has to look now and then.
  [[nodiscard]] bool uses_network() const { return uses_network_; }

 private:
  struct Link {
    int peer;
    PipeWriter writer;
    PipeReader reader;
    Doorbell* doorbell;
  };

  static bool pump(Link& link);

  Network& network_;
  std::vector<Link> links_;
  bool uses_network_ = false;
  std::string fetched_;
};

}  // namespace roundel::detail
