#include "transport/bootstrap/pmi_server.hpp"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

namespace roundel::detail {
namespace {

/// MPICH reads lines of up to 1024 bytes, and these hold more than the value.
constexpr std::size_t kLongestMapping = 900;

/// The value of PMI_process_mapping: blocks of (first host, hosts, ranks on each).
std::string process_mapping(const std::vector<int>& hosts) {
  struct Block {
    int first;
    int hosts;
    int ranks;
  };
  std::vector<Block> blocks;
  for (auto run = hosts.begin(); run != hosts.end();) {
    const auto end = std::find_if(run, hosts.end(), [&](int host) { return host != *run; });
    const auto ranks = static_cast<int>(end - run);
    if (!blocks.empty() && blocks.back().ranks == ranks &&
        blocks.back().first + blocks.back().hosts == *run) {
      ++blocks.back().hosts;
    } else {
      blocks.push_back({*run, 1, ranks});
    }
    run = end;
  }
  std::string text = "(vector";
  for (const Block& block : blocks)
    text += fmt::format(",({},{},{})", block.first, block.hosts, block.ranks);
  return text + ")";
}

}  // namespace

std::string pmi_field(std::string_view line, std::string_view key) {
  const std::string words = fmt::format(" {} ", line);
  const std::size_t found = words.find(fmt::format(" {}=", key));
  if (found == std::string::npos) return {};
  const std::size_t start = found + key.size() + 2;
  return words.substr(start, words.find(' ', start) - start);
}

PmiServer::PmiServer(const std::vector<int>& hosts, std::string name, Send send)
    : name_(std::move(name)),
      send_(std::move(send)),
      states_(hosts.size(), State::Running),
      running_(static_cast<int>(hosts.size())) {
  // Without it, MPICH compares the names of the hosts.
  if (std::string mapping = process_mapping(hosts); mapping.size() <= kLongestMapping) {
    values_["PMI_process_mapping"] = std::move(mapping);
  }
}

void PmiServer::take(int rank, std::string_view request) {
  const std::string command = pmi_field(request, "cmd");
  if (command == "init") {
    send_(rank, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0");
  } else if (command == "get_maxes") {
    send_(rank, "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024");
  } else if (command == "get_appnum") {
    send_(rank, "cmd=appnum appnum=0");
  } else if (command == "get_universe_size") {
    send_(rank, fmt::format("cmd=universe_size size={}", states_.size()));
  } else if (command == "get_my_kvsname") {
    send_(rank, "cmd=my_kvsname kvsname=" + name_);
  } else if (command == "put") {
    values_[pmi_field(request, "key")] = pmi_field(request, "value");
    send_(rank, "cmd=put_result rc=0 msg=success");
  } else if (command == "get") {
    const auto found = values_.find(pmi_field(request, "key"));
    send_(rank, found == values_.end() ? "cmd=get_result rc=-1 msg=key_not_found value=unknown"
                                       : "cmd=get_result rc=0 msg=success value=" + found->second);
  } else if ((command == "barrier_in" || command == "finalize") &&
             states_[rank] == State::Running) {
    states_[rank] = command == "finalize" ? State::Finalizing : State::InBarrier;
    --running_;
    release_waiting_ranks();
  } else {
    send_(rank, fmt::format("cmd={}_result rc=-1 msg=not_supported", command));
  }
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
    send_(rank, is_barrier ? "cmd=barrier_out" : "cmd=finalize_ack");
  }
}

}  // namespace roundel::detail
