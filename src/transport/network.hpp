#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/task.hpp"
#include "util/layout.hpp"
#include "util/shared_memory.hpp"

namespace roundel::detail {

/// What starts a job, and carries bytes between its hosts. One thread at a time calls it. After
/// start-up no call blocks. Between two ranks, transfers and messages each keep their order.
class Network {
 public:
  using Transfer = std::uint64_t;

  struct Mappings {
    /// By local rank; null where a rank offered nothing or its memory could not be mapped.
    std::vector<std::shared_ptr<SharedMemory>> memories;
    /// Why mapping failed, if it did.
    std::string problem;
  };

  virtual ~Network() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual const Layout& placement() const = 0;
  /// A job may be made of some of the launcher's processes, in any order.
  [[nodiscard]] virtual int launcher_rank(int rank) const { return rank; }
  /// Whether the calls after start-up can be made from the engine's threads.
  [[nodiscard]] virtual bool takes_threads() const = 0;

  // Start-up: all ranks make these calls together.
  virtual std::int64_t minimum(std::int64_t mine) = 0;
  bool everyone(bool agrees) { return minimum(agrees ? 1 : 0) == 1; }
  virtual Mappings share(const std::shared_ptr<SharedMemory>& mine) = 0;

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

/// Transfers that are awaited together. Empty ones are skipped, on both sides alike.
///
/// Where two ranks trade, each should send first. A large message waits for the receiver's consent,
/// which over TCP queues behind that rank's own data; the directions would then take turns.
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
