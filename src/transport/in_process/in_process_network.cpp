#include "transport/in_process/in_process_network.hpp"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

/// The transfers from one rank to another that still lack their other side, or their copy.
struct Wire {
  std::deque<std::pair<Network::Transfer, std::span<const std::byte>>> sends;
  std::deque<std::pair<Network::Transfer, std::span<std::byte>>> receives;
};

struct Offer {
  std::int64_t number = 0;
  std::shared_ptr<SharedMemory> memory{};
};

struct Hub {
  explicit Hub(const Layout& ranks) : layout(ranks), offers(ranks.size()), mail(ranks.size()) {}

  const Layout layout;
  std::mutex mutex;

  std::condition_variable all_offered;
  std::vector<Offer> offers;
  std::vector<Offer> last_offers;
  int offered = 0;
  int meetings = 0;

  std::map<std::pair<int, int>, Wire> wires;
  std::set<Network::Transfer> finished;
  Network::Transfer next_transfer = 0;
  std::vector<std::shared_ptr<void>> abandoned;
  std::vector<std::deque<std::pair<int, std::string>>> mail;
};

class InProcessNetwork final : public Network {
 public:
  InProcessNetwork(std::shared_ptr<Hub> hub, int rank) : hub_(std::move(hub)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const Layout& placement() const override { return hub_->layout; }
  [[nodiscard]] bool takes_threads() const override { return true; }

  std::int64_t minimum(std::int64_t mine) override {
    for (const Offer& offer : meet({.number = mine})) mine = std::min(mine, offer.number);
    return mine;
  }

  // All ranks get the same mappings, so that ThreadSanitizer sees their accesses as the same.
  Shares share(const std::shared_ptr<SharedMemory>& mine) override {
    const std::vector<Offer> offers = meet({.memory = mine});
    Shares shares;
    for (const int rank : placement().ranks_beside(rank_)) {
      shares.memories.push_back(offers[rank].memory);
    }
    return shares;
  }

  Transfer send(int peer, std::span<const std::byte> bytes) override {
    const std::lock_guard lock(hub_->mutex);
    return hub_->wires[{rank_, peer}].sends.emplace_back(hub_->next_transfer++, bytes).first;
  }

  Transfer receive(int peer, std::span<std::byte> bytes) override {
    const std::lock_guard lock(hub_->mutex);
    return hub_->wires[{peer, rank_}].receives.emplace_back(hub_->next_transfer++, bytes).first;
  }

  bool test(Transfer transfer) override {
    const std::lock_guard lock(hub_->mutex);
    for (auto& [ends, wire] : hub_->wires) {
      if (ends.first == rank_ || ends.second == rank_) copy_matches(wire);
    }
    return hub_->finished.erase(transfer) > 0;
  }

  void abandon(std::shared_ptr<void> memory) override {
    const std::lock_guard lock(hub_->mutex);
    hub_->abandoned.push_back(std::move(memory));
  }

  void post(int peer, std::string_view message) override {
    const std::lock_guard lock(hub_->mutex);
    hub_->mail[peer].emplace_back(rank_, message);
  }

  bool fetch(int& peer, std::string& message) override {
    const std::lock_guard lock(hub_->mutex);
    auto& mail = hub_->mail[rank_];
    if (mail.empty()) return false;
    std::tie(peer, message) = std::move(mail.front());
    mail.pop_front();
    return true;
  }

  bool flushed() override { return true; }

 private:
  std::vector<Offer> meet(Offer offer) {
    std::unique_lock lock(hub_->mutex);
    hub_->offers[rank_] = std::move(offer);
    const int meeting = hub_->meetings;
    if (++hub_->offered == hub_->layout.size()) {
      hub_->last_offers = hub_->offers;
      hub_->offered = 0;
      ++hub_->meetings;
      hub_->all_offered.notify_all();
    }
    hub_->all_offered.wait(lock, [&] { return hub_->meetings != meeting; });
    return hub_->last_offers;
  }

  void copy_matches(Wire& wire) {
    for (; !wire.sends.empty() && !wire.receives.empty();
         wire.sends.pop_front(), wire.receives.pop_front()) {
      const auto& [sent, from] = wire.sends.front();
      const auto& [received, to] = wire.receives.front();
      if (from.size() != to.size()) {
        fail(ErrorCode::System, "{} bytes were sent, but {} expected", from.size(), to.size());
      }
      std::memcpy(to.data(), from.data(), to.size());
      hub_->finished.insert({sent, received});
    }
  }

  std::shared_ptr<Hub> hub_;
  int rank_;
};

}  // namespace

std::vector<std::unique_ptr<Network>> in_process_networks(const Layout& layout) {
  const auto hub = std::make_shared<Hub>(layout);
  std::vector<std::unique_ptr<Network>> networks;
  networks.reserve(layout.size());
  for (int rank = 0; rank < layout.size(); ++rank) {
    networks.push_back(std::make_unique<InProcessNetwork>(hub, rank));
  }
  return networks;
}

}  // namespace roundel::detail
