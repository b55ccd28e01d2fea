#include "launcher/elastic/elastic.hpp"

#include <unistd.h>

#include <algorithm>

#include <fmt/ranges.h>

#include "launcher/cli/hosts.hpp"
#include "launcher/cli/parse.hpp"
#include "launcher/elastic/commit_tracker.hpp"
#include "launcher/elastic/host_pool.hpp"
#include "launcher/elastic/state_dir.hpp"
#include "launcher/job/world.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::EventType;
using Hosts = std::vector<HostInfo>;

/// How long ranks get to exit. One of the program's threads may keep a rank alive.
constexpr Time kTimeToLeave = 10s;
// The limit when --reset-limit is not given.
constexpr int kMaxResetsWithoutProgress = 3;
constexpr int kMostResets = 100;

std::string describe(const Hosts& hosts) {
  Words entries;
  for (const HostInfo& host : hosts) entries.push_back(fmt::format("{}:{}", host.name, host.slots));
  return fmt::to_string(fmt::join(entries, ","));
}

bool are_same(const Hosts& first, const Hosts& second) {
  return std::ranges::is_permutation(first, second);
}

class ElasticJob : public Observer {
 public:
  ElasticJob(const Options& options, Terminal& terminal)
      : options_(options),
        elastic_(options.elastic),
        terminal_(terminal),
        lock_(is_in_memory() ? Descriptor() : claim_state_dir(options)),
        host_pool_(options, detail::Config::from_environment(), terminal.console) {}

  Outcome run(const std::string& payload) {
    for (;; ++number_) {
      if (std::optional<Outcome> end = await_hosts()) return *end;
      Outcome outcome = run_next_world(payload);
      if (outcome.interrupted || (!outcome.root_cause && !world_.left_at)) return outcome;
      if (!world_.refusal.empty()) return {RootCause{1, {world_.refusal}}};
      host_pool_.probe();
      if (outcome.root_cause && !world_.left_at && !may_go_on_after(*outcome.root_cause))
        return outcome;
    }
  }

  std::optional<RootCause> tick() override {
    poll();
    if (world_.left_at && clock_.now() - *world_.left_at > kTimeToLeave) return RootCause{1, {}};
    if (!world_.is_asked_to_stop && host_pool_.is_settled() && !are_same(wanted(), world_.hosts)) {
      say("the hosts have changed, so the ranks will start again after their next commit");
      request_exit();
    }
    return std::nullopt;
  }

  void take(const detail::StatusEvent& event) override {
    if (event.type == EventType::Leaving && !world_.left_at) world_.left_at = clock_.now();
    if (event.type == EventType::Unrecoverable && world_.refusal.empty())
      world_.refusal = event.text;
    if (event.type == EventType::Pinned && only_host_.empty()) {
      only_host_ = world_.hosts.front().name;
      if (elastic_.discovery.empty() && options_.hosts.size() == 1) return;
      say(fmt::format(
          "warning: the job stays on host {}, whose memory has the only copy of its sharded "
          "tables. To use other hosts or to outlive this one, it needs --state-dir on shared "
          "storage",
          only_host_));
    }
    if (event.type != EventType::Committed) return;
    const auto commit = parse_number<std::int64_t>(event.text).value_or(0);
    if (!commit_tracker_.record(event.value, commit, world_.hosts)) return;
    resets_without_progress_ = 0;
    last_failed_host_.clear();
  }

  void prepare_to_suspend() override { host_pool_.prepare_to_suspend(); }

 private:
  struct World {
    Hosts hosts;
    bool hands_over = false;
    bool is_asked_to_stop = false;
    std::optional<Time> left_at{};
    /// Why a restart would not help, if a rank has said so.
    std::string refusal{};
  };

  [[nodiscard]] bool is_in_memory() const { return elastic_.state_dir.empty(); }
  [[nodiscard]] bool needs_holder() const {
    return is_in_memory() && !commit_tracker_.newest().empty();
  }
  [[nodiscard]] bool has_holder(const Hosts& hosts) const {
    return std::ranges::any_of(
        hosts, [&](const HostInfo& host) { return commit_tracker_.is_holder(host); });
  }
  void say(std::string_view line) { terminal_.console.say(line); }

  void request_exit() {
    world_.is_asked_to_stop = true;
    host_pool_.request_exit(number_);
  }

  void poll() {
    clock_.advance();
    Words kept = needs_holder() && !has_holder(wanted()) ? commit_tracker_.holders() : Words{};
    for (const HostInfo& host : world_.hosts) kept.push_back(host.name);
    for (const std::string& host : host_pool_.poll(clock_.now(), kept))
      commit_tracker_.forget(host);
  }

  /// The slots that the ranks would take now. There may be too few.
  [[nodiscard]] Hosts wanted() const {
    Hosts hosts;
    // Hosts that have already run come first, so a host that comes back displaces none of them.
    for (const bool has_run : {true, false}) {
      for (const HostInfo& host : host_pool_.usable()) {
        if (commit_tracker_.is_holder(host) == has_run &&
            (only_host_.empty() || host.name == only_host_))
          hosts.push_back(host);
      }
    }
    return fill(hosts, std::min(slots_of(hosts), elastic_.most_ranks));
  }

  /// Chooses the hosts for the next world, or returns why it cannot.
  std::string choose_hosts() {
    Hosts hosts = wanted();
    const int listed = host_pool_.listed_slots();
    if (number_ == 0 && listed < elastic_.first_ranks)
      return fmt::format("-np is {}, and the hosts have {} slots", elastic_.first_ranks, listed);
    if (slots_of(hosts) < elastic_.fewest_ranks) {
      return fmt::format("--min-np is {}, and the hosts that can be used have {} slots",
                         elastic_.fewest_ranks, slots_of(hosts));
    }
    const bool hands_over = needs_holder() && !has_holder(hosts);
    if (hands_over) {
      // One old host stays until it has copied the commit to the new ones. That world runs no
      // training step.
      const Words holders = commit_tracker_.holders();
      const auto answers = [&](const std::string& name) { return host_pool_.answers(name); };
      const auto giver = std::ranges::find_if(holders, answers);
      if (giver == holders.end()) {
        return fmt::format(
            "no host that had the last commit in its memory ({}) answers. --state-dir on shared "
            "storage would outlive them",
            fmt::join(holders, ", "));
      }
      hosts.insert(hosts.begin(), {*giver, 1});
    }
    world_ = {hosts, hands_over};
    return {};
  }

  /// Returns an outcome if the job ends before there are enough hosts.
  std::optional<Outcome> await_hosts() {
    world_ = {};
    bool has_told = false;
    for (const Time start = clock_.now();; await({terminal_.endings.descriptor()}, 5ms)) {
      if (const auto signal = terminal_.endings.next())
        return Outcome{Terminal::ended_by(signal->number), true};
      if (const auto signal = terminal_.job_control.next(); signal && signal->number == SIGTSTP) {
        prepare_to_suspend();
        kill(getpid(), SIGSTOP);
      }
      poll();
      if (!host_pool_.is_settled()) continue;
      const std::string lack = choose_hosts();
      if (lack.empty()) return std::nullopt;
      const Time waited = clock_.now() - start;
      if (elastic_.timeout > 0s && waited > elastic_.timeout) {
        const std::string time = detail::format_time(elastic_.timeout);
        return Outcome{RootCause{
            1, {fmt::format("too few hosts for {} (--elastic-timeout): {}", time, lack)}}};
      }
      if (waited > 1s && !std::exchange(has_told, true)) say("waiting for hosts: " + lack);
    }
  }

  Outcome run_next_world(const std::string& payload) {
    Options options = options_;
    options.hosts = world_.hosts;
    JobSpec spec = make_job_spec(options, payload);
    for (const HostInfo& host : world_.hosts)
      spec.memories.push_back(host_pool_.memory_of(host.name));
    spec.world = number_;
    spec.resets = resets_;
    spec.reset_limit = elastic_.reset_limit.value_or(kMostResets);
    spec.hands_over = world_.hands_over;
    spec.state_dir = elastic_.state_dir;
    for (const auto& [state, commit] : commit_tracker_.newest())
      spec.commits += fmt::format("{}:{} ", state, commit);
    if (number_ > 0) {
      say(fmt::format("starting again with -np {} on {}{}", spec.size(), describe(world_.hosts),
                      spec.commits.empty() ? ", and nothing has been committed" : ""));
    }
    if (world_.hands_over) request_exit();
    return run_world(options, std::move(spec), terminal_, this);
  }

  bool may_go_on_after(RootCause& root_cause) {
    std::string limit;
    if (++resets_ > elastic_.reset_limit.value_or(kMostResets)) {
      limit = fmt::format("{} resets", resets_ - 1);
    } else if (++resets_without_progress_ > kMaxResetsWithoutProgress && !elastic_.reset_limit) {
      limit = fmt::format("{} resets that got to no new commit", kMaxResetsWithoutProgress);
    }
    if (!limit.empty()) {
      root_cause.lines.insert(root_cause.lines.begin(),
                              fmt::format("giving up after {} (--reset-limit)", limit));
      return false;
    }
    for (const std::string& line : root_cause.lines) say(line);
    // The host may be at fault, as with a broken GPU.
    Hosts others = host_pool_.usable();
    std::erase_if(others, [&](const HostInfo& host) { return host.name == root_cause.host; });
    if (!root_cause.host.empty() &&
        std::exchange(last_failed_host_, root_cause.host) == root_cause.host &&
        only_host_.empty() && slots_of(others) >= elastic_.fewest_ranks) {
      host_pool_.start_cooldown(root_cause.host, "has failed twice in a row");
    }
    return true;
  }

  const Options& options_;
  const ElasticOptions& elastic_;
  Terminal& terminal_;
  Descriptor lock_;
  HostPool host_pool_;
  ActiveClock clock_;
  CommitTracker commit_tracker_;
  World world_;
  int number_ = 0;
  int resets_ = 0;
  int resets_without_progress_ = 0;
  std::string last_failed_host_;
  /// Set if the commits exist only on this host and cannot be copied, so the job must stay on it.
  std::string only_host_;
};

}  // namespace

Outcome run_elastic(const Options& options, const std::string& payload, Terminal& terminal) {
  return ElasticJob(options, terminal).run(payload);
}

}  // namespace roundel::launcher
