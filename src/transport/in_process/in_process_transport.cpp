#include "transport/in_process/in_process_transport.hpp"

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

/// The transfers from one rank to another that are not matched or not copied yet.
struct TransferQueue {
  std::deque<std::pair<Network::Transfer, std::span<const std::byte>>> sends;
  std::deque<std::pair<Network::Transfer, std::span<std::byte>>> receives;
};

struct Contribution {
  std::int64_t number = 0;
  std::shared_ptr<SharedMemory> memory{};
};

struct SharedState {
  explicit SharedState(const Layout& ranks)
      : layout(ranks), contributions(ranks.size()), messages(ranks.size()) {}

  const Layout layout;
  std::mutex mutex;

  std::condition_variable all_arrived;
  std::vector<Contribution> contributions;
  std::vector<Contribution> last_contributions;
  int arrived = 0;
  int rounds = 0;

  std::map<std::pair<int, int>, TransferQueue> queues;
  std::set<Network::Transfer> finished;
  Network::Transfer next_transfer = 0;
  std::vector<std::shared_ptr<void>> abandoned;
  std::vector<std::deque<std::pair<int, std::string>>> messages;
};

class InProcessTransport final : public Transport {
 public:
  InProcessTransport(std::shared_ptr<SharedState> state, int rank)
      : state_(std::move(state)), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const Layout& placement() const override { return state_->layout; }
  [[nodiscard]] bool takes_threads() const override { return true; }

  std::int64_t minimum(std::int64_t mine) override {
    for (const Contribution& contribution : allgather({.number = mine}))
      mine = std::min(mine, contribution.number);
    return mine;
  }

  // All ranks get the same mappings, so that ThreadSanitizer sees their accesses as the same.
  Mappings share(const std::shared_ptr<SharedMemory>& mine) override {
    const std::vector<Contribution> contributions = allgather({.memory = mine});
    Mappings mappings;
    for (const int rank : placement().ranks_beside(rank_)) {
      mappings.memories.push_back(contributions[rank].memory);
    }
    return mappings;
  }

  Transfer send(int peer, std::span<const std::byte> bytes) override {
    const std::lock_guard lock(state_->mutex);
    return state_->queues[{rank_, peer}].sends.emplace_back(state_->next_transfer++, bytes).first;
  }

  Transfer receive(int peer, std::span<std::byte> bytes) override {
    const std::lock_guard lock(state_->mutex);
    return state_->queues[{peer, rank_}]
        .receives.emplace_back(state_->next_transfer++, bytes)
        .first;
  }

  bool test(Transfer transfer) override {
    const std::lock_guard lock(state_->mutex);
    for (auto& [ends, queue] : state_->queues) {
      if (ends.first == rank_ || ends.second == rank_) copy_matches(queue);
    }
    return state_->finished.erase(transfer) > 0;
  }

  void abandon(std::shared_ptr<void> memory) override {
    const std::lock_guard lock(state_->mutex);
    state_->abandoned.push_back(std::move(memory));
  }

  void post(int peer, std::string_view message) override {
    const std::lock_guard lock(state_->mutex);
    state_->messages[peer].emplace_back(rank_, message);
  }

  bool fetch(int& peer, std::string& message) override {
    const std::lock_guard lock(state_->mutex);
    auto& messages = state_->messages[rank_];
    if (messages.empty()) return false;
    std::tie(peer, message) = std::move(messages.front());
    messages.pop_front();
    return true;
  }

  bool flushed() override { return true; }

 private:
  std::vector<Contribution> allgather(Contribution contribution) {
    std::unique_lock lock(state_->mutex);
    state_->contributions[rank_] = std::move(contribution);
    const int round = state_->rounds;
    if (++state_->arrived == state_->layout.size()) {
      state_->last_contributions = state_->contributions;
      state_->arrived = 0;
      ++state_->rounds;
      state_->all_arrived.notify_all();
    }
    state_->all_arrived.wait(lock, [&] { return state_->rounds != round; });
    return state_->last_contributions;
  }

  void copy_matches(TransferQueue& queue) {
    for (; !queue.sends.empty() && !queue.receives.empty();
         queue.sends.pop_front(), queue.receives.pop_front()) {
      const auto& [sent, from] = queue.sends.front();
      const auto& [received, to] = queue.receives.front();
      if (from.size() != to.size()) {
        fail(ErrorCode::System, "{} bytes were sent, but {} expected", from.size(), to.size());
      }
      std::memcpy(to.data(), from.data(), to.size());
      state_->finished.insert({sent, received});
    }
  }

  std::shared_ptr<SharedState> state_;
  int rank_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> in_process_transports(const Layout& layout) {
  const auto state = std::make_shared<SharedState>(layout);
  std::vector<std::unique_ptr<Transport>> transports;
  transports.reserve(layout.size());
  for (int rank = 0; rank < layout.size(); ++rank) {
    transports.push_back(std::make_unique<InProcessTransport>(state, rank));
  }
  return transports;
}

}  // namespace roundel::detail
