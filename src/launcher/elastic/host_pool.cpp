#include "launcher/elastic/host_pool.hpp"

#include <algorithm>
#include <random>

#include "launcher/cli/hosts.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// How long to wait for a new host to answer, so that hosts which are listed together are added
/// together.
constexpr Time kTimeToConnect = 5s;

std::string new_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace

HostPool::HostPool(const Options& options, const detail::Config& config, Console& console)
    : options_(&options),
      console_(&console),
      timeouts_{config.start_timeout, config.peer_timeout, 0s} {
  const ElasticOptions& elastic = options.elastic;
  if (config.peer_timeout > 0s)
    timeouts_.launcher_silence = std::max<Time>(config.peer_timeout, 10min);
  if (!elastic.discovery.empty()) discovery_.emplace(elastic, config.start_timeout, console);
  list(options.hosts);
}

HostPool::~HostPool() {
  for (const Member& member : members_) {
    if (member.agent) member.agent->disconnect();
  }
}

void HostPool::list(const std::vector<HostInfo>& hosts) {
  for (Member& member : members_) member.host.slots = 0;
  for (const HostInfo& host : hosts) {
    const auto [entry, is_new] = indices_.emplace(host.name, members_.size());
    if (is_new) members_.push_back({host, new_token()});
    members_[entry->second].host = host;
  }
}

Words HostPool::poll(Time now, const Words& kept) {
  Words released;
  now_ = now;
  if (const auto hosts = discovery_ ? discovery_->poll(now) : std::nullopt) list(*hosts);
  for (Member& member : members_) {
    if (member.host.slots > 0 || std::ranges::count(kept, member.host.name) > 0) {
      poll(member);
    } else if (member.agent) {
      // The agent needs a moment to exit, and the host may be listed again before it has.
      member.agent->disconnect();
      released_.push_back(std::move(member.agent));
      released.push_back(member.host.name);
    }
  }
  std::erase_if(released_, [&](const auto& agent) { return agent->poll(now).has_value(); });
  return released;
}

void HostPool::poll(Member& member) {
  std::optional<std::string> fate;
  try {
    if (member.agent) {
      fate = member.agent->poll(now_);
    } else if (now_ >= member.cooldown_until) {
      member.agent =
          std::make_unique<HostAgent>(*options_, member.host.name, member.token, timeouts_, now_);
    }
  } catch (const Error& error) {
    fate = fmt::format("cannot be reached: {}", error.what());
  }
  if (!fate) return;
  member.agent.reset();
  start_cooldown(member.host.name, *fate);
}

void HostPool::start_cooldown(const std::string& host, std::string_view reason) {
  Member& member = members_[indices_.at(host)];
  const ElasticOptions& elastic = options_->elastic;
  member.last_cooldown =
      std::clamp(2 * member.last_cooldown, elastic.min_cooldown, elastic.max_cooldown);
  member.cooldown_until = now_ + member.last_cooldown;
  console_->say(fmt::format("warning: host {} is left out for {}, since it {}", host,
                            detail::format_time(member.last_cooldown), reason));
}

void HostPool::probe() {
  for (const Member& member : members_) {
    if (member.agent) member.agent->probe();
  }
}

void HostPool::request_exit(int world) {
  for (const Member& member : members_) {
    if (member.agent) member.agent->request_exit(world);
  }
}

void HostPool::prepare_to_suspend() const {
  for (const Member& member : members_) {
    if (member.agent) member.agent->prepare_to_suspend();
  }
}

std::vector<HostInfo> HostPool::usable() const {
  std::vector<HostInfo> hosts;
  for (const Member& member : members_) {
    if (member.host.slots > 0 && now_ >= member.cooldown_until && answers(member.host.name))
      hosts.push_back(member.host);
  }
  return hosts;
}

int HostPool::listed_slots() const {
  int slots = 0;
  for (const Member& member : members_) slots = std::min(slots + member.host.slots, kMaxRanks);
  return slots;
}

bool HostPool::answers(const std::string& host) const {
  const Member& member = members_[indices_.at(host)];
  return member.agent && member.agent->is_ready();
}

bool HostPool::is_settled() const {
  return std::ranges::none_of(members_, [&](const Member& member) {
    const HostAgent* const agent = member.agent.get();
    if (agent == nullptr) return false;
    return agent->is_ready() ? !agent->is_confirmed() : now_ - agent->started() < kTimeToConnect;
  });
}

std::string HostPool::memory_of(const std::string& host) const {
  return JobSpec::kMemoryPrefix + members_[indices_.at(host)].token;
}

}  // namespace roundel::launcher
