#include "transport/bootstrap/pmi_server.hpp"

#include <algorithm>
#include <utility>

namespace roundel::detail {

PmiServer::PmiServer(const std::vector<std::string>& machines, std::string job, Send send)
    : job_{static_cast<int>(machines.size()), std::move(job)},
      send_(std::move(send)),
      states_(machines.size(), State::Running),
      running_(job_.size) {
  publish_hosts(machines, *this);
}

std::optional<std::string> PmiServer::get(const std::string& key) {
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

void PmiServer::take(int rank, std::string_view request) {
  if (!is_pmi_barrier(request)) return send_(rank, pmi_reply(request, job_, *this));
  if (states_[rank] != State::Running) return;
  states_[rank] = pmi_field(request, "cmd") == "finalize" ? State::Finalizing : State::InBarrier;
  --running_;
  release_waiting_ranks();
}

void PmiServer::remove(int rank) {
  if (std::exchange(states_[rank], State::Gone) == State::Running) --running_;
  release_waiting_ranks();
}

// Finalizing is a barrier too, and rank 0 leaves it last, since its process runs this server.
void PmiServer::release_waiting_ranks() {
  if (running_ > 0) return;
  const bool is_barrier = std::ranges::count(states_, State::InBarrier) > 0;
  for (auto rank = static_cast<int>(states_.size()) - 1; rank >= 0; --rank) {
    if (states_[rank] != (is_barrier ? State::InBarrier : State::Finalizing)) continue;
    states_[rank] = is_barrier ? State::Running : State::Gone;
    running_ += is_barrier ? 1 : 0;
    send_(rank, pmi_reply(is_barrier ? "cmd=barrier_in" : "cmd=finalize", job_, *this));
  }
}

}  // namespace roundel::detail
