#include "transport/channel.hpp"

#include <algorithm>

namespace roundel::detail {

Channel::Channel(Network& network, const Host& host, int parent, std::span<const int> children)
    : network_(network) {
  const Layout& layout = host.layout();
  const auto connect = [&](int peer, bool is_parent) {
    if (layout.host_of(peer) != layout.host_of(host.rank())) {
      uses_network_ = true;
      return;
    }
    Segment& theirs = host.segment(layout.local_rank(peer));
    Segment& child = is_parent ? host.segment(host.local_rank()) : theirs;
    links_.push_back({peer, PipeWriter(is_parent ? child.to_parent : child.from_parent),
                      PipeReader(is_parent ? child.from_parent : child.to_parent),
                      &theirs.doorbell});
  };
  if (parent >= 0) connect(parent, true);
  for (const int child : children) connect(child, false);
}

void Channel::send(int peer, std::string_view message) {
  const auto link = std::find_if(links_.begin(), links_.end(),
                                 [&](const Link& other) { return other.peer == peer; });
  if (link == links_.end()) {
    network_.post(peer, message);
    return;
  }
  link->writer.queue(message);
  if (link->writer.flush()) link->doorbell->ring();
}

bool Channel::pump(Link& link) {
  const bool wrote = link.writer.flush();
  const bool read = link.reader.fill();
  const bool made_room = read && link.reader.acknowledge();
  if (wrote || made_room) link.doorbell->ring();
  return wrote || read;
}

bool Channel::flushed() const {
  return (!uses_network_ || network_.flushed()) &&
         std::all_of(links_.begin(), links_.end(),
                     [](const Link& link) { return link.writer.flushed(); });
}

}  // namespace roundel::detail
