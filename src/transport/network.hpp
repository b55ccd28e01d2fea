#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/task.hpp"

namespace roundel::detail {

/// Moves bytes between ranks that share no memory. One thread at a time calls it, and no call
/// blocks. Between two ranks, transfers arrive in order, and so do control messages.
class Network {
 public:
  using Transfer = std::uint64_t;

  virtual ~Network() = default;

  // Tensor data. Both sides give the same length, and the bytes are in use until test() is true.
  virtual Transfer send(int peer, std::span<const std::byte> bytes) = 0;
  virtual Transfer receive(int peer, std::span<std::byte> bytes) = 0;
  virtual bool test(Transfer transfer) = 0;
  /// Gives up the unfinished transfers. `memory` is held for as long as they might still touch it.
  virtual void abandon(std::shared_ptr<void> memory) = 0;

  // Control messages, which are copied.
  virtual void post(int peer, std::string_view message) = 0;
  virtual bool fetch(int& peer, std::string& message) = 0;
  /// Whether every posted message has left.
  virtual bool flushed() = 0;
};

/// Transfers that are awaited together. Both sides skip empty ones.
///
/// When two ranks exchange data, each should send before it receives. A large message waits for the
/// receiver's handshake, which over TCP queues behind the receiver's own data. The two directions
/// would then alternate instead of overlapping.
class Transfers {
 public:
  void send(Network& network, int peer, std::span<const std::byte> bytes) {
    if (!bytes.empty()) pending_.push_back(network.send(peer, bytes));
  }
  void receive(Network& network, int peer, std::span<std::byte> bytes) {
    if (!bytes.empty()) pending_.push_back(network.receive(peer, bytes));
  }

  [[nodiscard]] auto done(Network& network) {
    return Until([this, &network] {
      while (!pending_.empty() && network.test(pending_.back())) pending_.pop_back();
      return pending_.empty();
    });
  }

 private:
  std::vector<Network::Transfer> pending_;
};

}  // namespace roundel::detail
