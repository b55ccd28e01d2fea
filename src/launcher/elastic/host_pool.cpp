#include "launcher/elastic/host_pool.hpp"

#include <algorithm>
#include <random>

#include "launcher/cli/hosts.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

/// So that hosts which are listed together join together.
constexpr Time kTimeToConnect = 5s;

std::string new_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace

Fleet::Fleet(const Options& options, const detail::Config& config, Console& console)
    : options_(&options),
      console_(&console),
      timeouts_{config.start_timeout, config.peer_timeout, 0s} {
  const ElasticOptions& elastic = options.elastic;
  if (config.peer_timeout > 0s) timeouts_.abandonment = std::max<Time>(config.peer_timeout, 10min);
  if (!elastic.discovery.empty()) discovery_.emplace(elastic, config.start_timeout, console);
  list(options.hosts);
}

Fleet::~Fleet() {
  for (const Member& member : members_) {
    if (member.warden) member.warden->hang_up();
  }
}

void Fleet::list(const std::vector<Host>& hosts) {
  for (Member& member : members_) member.host.slots = 0;
  for (const Host& host : hosts) {
    const auto [entry, is_new] = indices_.emplace(host.name, members_.size());
    if (is_new) members_.push_back({host, new_token()});
    members_[entry->second].host = host;
  }
}

Words Fleet::poll(Time now, const Words& kept) {
  Words released;
  now_ = now;
  if (const auto hosts = discovery_ ? discovery_->poll(now) : std::nullopt) list(*hosts);
  for (Member& member : members_) {
    if (member.host.slots > 0 || std::ranges::count(kept, member.host.name) > 0) {
      poll(member);
    } else if (member.warden) {
      // The warden is gone in a moment, and the host may come back before that.
      member.warden->hang_up();
      released_.push_back(std::move(member.warden));
      released.push_back(member.host.name);
    }
  }
  std::erase_if(released_, [&](const auto& warden) { return warden->poll(now).has_value(); });
  return released;
}

void Fleet::poll(Member& member) {
  std::optional<std::string> fate;
  try {
    if (member.warden) {
      fate = member.warden->poll(now_);
    } else if (now_ >= member.rests_until) {
      member.warden =
          std::make_unique<Warden>(*options_, member.host.name, member.token, timeouts_, now_);
    }
  } catch (const Error& error) {
    fate = fmt::format("cannot be reached: {}", error.what());
  }
  if (!fate) return;
  member.warden.reset();
  rest(member.host.name, *fate);
}

void Fleet::rest(const std::string& host, std::string_view reason) {
  Member& member = members_[indices_.at(host)];
  const ElasticOptions& elastic = options_->elastic;
  member.last_rest = std::clamp(2 * member.last_rest, elastic.shortest_rest, elastic.longest_rest);
  member.rests_until = now_ + member.last_rest;
  console_->say(fmt::format("warning: host {} is left out for {}, since it {}", host,
                            detail::format_time(member.last_rest), reason));
}

void Fleet::probe() {
  for (const Member& member : members_) {
    if (member.warden) member.warden->probe();
  }
}

void Fleet::dismiss(int world) {
  for (const Member& member : members_) {
    if (member.warden) member.warden->dismiss(world);
  }
}

std::vector<Host> Fleet::usable() const {
  std::vector<Host> hosts;
  for (const Member& member : members_) {
    if (member.host.slots > 0 && now_ >= member.rests_until && answers(member.host.name))
      hosts.push_back(member.host);
  }
  return hosts;
}

int Fleet::listed_slots() const {
  int slots = 0;
  for (const Member& member : members_) slots = std::min(slots + member.host.slots, kMaxRanks);
  return slots;
}

bool Fleet::answers(const std::string& host) const {
  const Member& member = members_[indices_.at(host)];
  return member.warden && member.warden->is_ready();
}

bool Fleet::is_settled() const {
  return std::ranges::none_of(members_, [&](const Member& member) {
    const Warden* const warden = member.warden.get();
    if (warden == nullptr) return false;
    return warden->is_ready() ? !warden->is_confirmed() : now_ - warden->started() < kTimeToConnect;
  });
}

std::string Fleet::memory_of(const std::string& host) const {
  return Plan::kMemoryPrefix + members_[indices_.at(host)].token;
}

}  // namespace roundel::launcher
