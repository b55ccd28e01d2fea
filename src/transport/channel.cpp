#include "transport/channel.hpp"

#include <algorithm>
#include <array>
#include <cstring>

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
                      &theirs.notifier});
  };
  if (parent >= 0) connect(parent, true);
  for (const int child : children) connect(child, false);
}

Channel::Link* Channel::queue(int peer, std::string_view message) {
  for (Link& link : links_) {
    if (link.peer != peer) continue;
    link.writer.queue(message);
    return &link;
  }
  network_.post(peer, message);
  return nullptr;
}

void Channel::send(int peer, std::string_view message) {
  if (Link* link = queue(peer, message)) write(*link);
}

void Channel::send_heartbeat(int peer, Time time) {
  std::array<char, 1 + sizeof time> heartbeat{kHeartbeatMark};
  std::memcpy(&heartbeat[1], &time, sizeof time);
  // If other messages are queued, leave the flush to poll(), which also wakes the reader for those
  // messages.
  const bool alone = std::all_of(links_.begin(), links_.end(), [&](const Link& link) {
    return link.peer != peer || link.writer.flushed();
  });
  Link* link = queue(peer, {heartbeat.data(), heartbeat.size()});
  if (link != nullptr && alone) link->writer.flush();
}

Time Channel::time_of_heartbeat(std::string_view heartbeat) {
  Time::rep count = 0;
  heartbeat.copy(reinterpret_cast<char*>(&count), sizeof count, 1);
  return Time(count);
}

bool Channel::write(Link& link) {
  if (!link.writer.flush()) return false;
  link.notifier->notify();
  return true;
}

bool Channel::read(Link& link) {
  if (!link.reader.fill()) return false;
  if (link.reader.acknowledge()) link.notifier->notify();
  return true;
}

bool Channel::flushed() const {
  return (!uses_network_ || network_.flushed()) &&
         std::all_of(links_.begin(), links_.end(),
                     [](const Link& link) { return link.writer.flushed(); });
}

}  // namespace roundel::detail
