#include "launcher/elastic/elastic.hpp"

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
using detail::News;
using Hosts = std::vector<Host>;

/// A thread of the program's may keep a rank from exiting.
constexpr Time kTimeToLeave = 10s;
// Without --reset-limit.
constexpr int kMostResetsInVain = 3;
constexpr int kMostResets = 100;

std::string describe(const Hosts& hosts) {
  Words entries;
  for (const Host& host : hosts) entries.push_back(fmt::format("{}:{}", host.name, host.slots));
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
        fleet_(options, detail::Config::from_environment(), terminal.console) {}

  Outcome run(const std::string& payload) {
    for (;; ++number_) {
      if (std::optional<Outcome> end = await_hosts()) return *end;
      Outcome outcome = run_next_world(payload);
      if (outcome.interrupted || (!outcome.verdict && !world_.left_at)) return outcome;
      if (!world_.refusal.empty()) return {Verdict{1, {world_.refusal}}};
      fleet_.probe();
      if (outcome.verdict && !world_.left_at && !may_go_on_after(*outcome.verdict)) return outcome;
    }
  }

  std::optional<Verdict> tick() override {
    poll();
    if (world_.left_at && clock_.now() - *world_.left_at > kTimeToLeave) return Verdict{1, {}};
    if (!world_.is_dismissed && fleet_.is_settled() && !are_same(wanted(), world_.hosts)) {
      say("the hosts have changed, so the ranks will start again after their next commit");
      dismiss();
    }
    return std::nullopt;
  }

  void take(const detail::Notice& notice) override {
    if (notice.news == News::Leaving && !world_.left_at) world_.left_at = clock_.now();
    if (notice.news == News::Hopeless && world_.refusal.empty()) world_.refusal = notice.text;
    if (notice.news == News::Pinned && only_host_.empty()) {
      only_host_ = world_.hosts.front().name;
      if (elastic_.discovery.empty() && options_.hosts.size() == 1) return;
      say(fmt::format(
          "warning: the job stays on host {}, whose memory has the only copy of its sharded "
          "tables. To use other hosts or to outlive this one, it needs --state-dir on shared "
          "storage",
          only_host_));
    }
    if (notice.news != News::Committed) return;
    const auto commit = parse_number<std::int64_t>(notice.text).value_or(0);
    if (!custody_.record(notice.value, commit, world_.hosts)) return;
    resets_in_vain_ = 0;
    last_culprit_.clear();
  }

 private:
  struct World {
    Hosts hosts;
    bool hands_over = false;
    bool is_dismissed = false;
    std::optional<Time> left_at{};
    /// Why another world would not help.
    std::string refusal{};
  };

  [[nodiscard]] bool is_in_memory() const { return elastic_.state_dir.empty(); }
  [[nodiscard]] bool needs_holder() const { return is_in_memory() && !custody_.newest().empty(); }
  [[nodiscard]] bool has_holder(const Hosts& hosts) const {
    return std::ranges::any_of(hosts, [&](const Host& host) { return custody_.is_holder(host); });
  }
  void say(std::string_view line) { terminal_.console.say(line); }

  void dismiss() {
    world_.is_dismissed = true;
    fleet_.dismiss(number_);
  }

  void poll() {
    clock_.advance();
    Words kept = needs_holder() && !has_holder(wanted()) ? custody_.holders() : Words{};
    for (const Host& host : world_.hosts) kept.push_back(host.name);
    for (const std::string& host : fleet_.poll(clock_.now(), kept)) custody_.forget(host);
  }

  /// The slots that the ranks would take now. There may be too few.
  [[nodiscard]] Hosts wanted() const {
    Hosts hosts;
    // Those that have run stay first, so one that comes back displaces none.
    for (const bool has_run : {true, false}) {
      for (const Host& host : fleet_.usable()) {
        if (custody_.is_holder(host) == has_run && (only_host_.empty() || host.name == only_host_))
          hosts.push_back(host);
      }
    }
    return fill(hosts, std::min(slots_of(hosts), elastic_.most_ranks));
  }

  /// Takes the hosts for the next world, or says why there are none.
  std::string choose_hosts() {
    Hosts hosts = wanted();
    const int listed = fleet_.listed_slots();
    if (number_ == 0 && listed < elastic_.first_ranks)
      return fmt::format("-np is {}, and the hosts have {} slots", elastic_.first_ranks, listed);
    if (slots_of(hosts) < elastic_.fewest_ranks) {
      return fmt::format("--min-np is {}, and the hosts that can be used have {} slots",
                         elastic_.fewest_ranks, slots_of(hosts));
    }
    const bool hands_over = needs_holder() && !has_holder(hosts);
    if (hands_over) {
      // One that is on its way out hands the commit on, in a world that takes no step.
      const Words holders = custody_.holders();
      const auto answers = [&](const std::string& name) { return fleet_.answers(name); };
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

  /// Gives the end of the job, if it comes first.
  std::optional<Outcome> await_hosts() {
    world_ = {};
    bool has_told = false;
    for (const Time start = clock_.now();; await({terminal_.endings.descriptor()}, 5ms)) {
      if (const auto signal = terminal_.endings.next())
        return Outcome{Terminal::ended_by(signal->number), true};
      poll();
      if (!fleet_.is_settled()) continue;
      const std::string lack = choose_hosts();
      if (lack.empty()) return std::nullopt;
      const Time waited = clock_.now() - start;
      if (elastic_.timeout > 0s && waited > elastic_.timeout) {
        const std::string time = detail::format_time(elastic_.timeout);
        return Outcome{
            Verdict{1, {fmt::format("too few hosts for {} (--elastic-timeout): {}", time, lack)}}};
      }
      if (waited > 1s && !std::exchange(has_told, true)) say("waiting for hosts: " + lack);
    }
  }

  Outcome run_next_world(const std::string& payload) {
    Options options = options_;
    options.hosts = world_.hosts;
    Plan plan = make_plan(options, payload);
    for (const Host& host : world_.hosts) plan.memories.push_back(fleet_.memory_of(host.name));
    plan.world = number_;
    plan.hands_over = world_.hands_over;
    plan.state_dir = elastic_.state_dir;
    for (const auto& [state, commit] : custody_.newest())
      plan.commits += fmt::format("{}:{} ", state, commit);
    if (number_ > 0) {
      say(fmt::format("starting again with -np {} on {}{}", plan.size(), describe(world_.hosts),
                      plan.commits.empty() ? ", and nothing has been committed" : ""));
    }
    if (world_.hands_over) dismiss();
    return run_world(options, plan, terminal_, this);
  }

  bool may_go_on_after(Verdict& verdict) {
    std::string limit;
    if (++resets_ > elastic_.reset_limit.value_or(kMostResets)) {
      limit = fmt::format("{} resets", resets_ - 1);
    } else if (++resets_in_vain_ > kMostResetsInVain && !elastic_.reset_limit) {
      limit = fmt::format("{} resets that got to no new commit", kMostResetsInVain);
    }
    if (!limit.empty()) {
      verdict.lines.insert(verdict.lines.begin(),
                           fmt::format("giving up after {} (--reset-limit)", limit));
      return false;
    }
    for (const std::string& line : verdict.lines) say(line);
    // The fault may lie with the host, as with a broken card.
    Hosts others = fleet_.usable();
    std::erase_if(others, [&](const Host& host) { return host.name == verdict.host; });
    if (!verdict.host.empty() && std::exchange(last_culprit_, verdict.host) == verdict.host &&
        only_host_.empty() && slots_of(others) >= elastic_.fewest_ranks) {
      fleet_.rest(verdict.host, "has failed twice in a row");
    }
    return true;
  }

  const Options& options_;
  const ElasticOptions& elastic_;
  Terminal& terminal_;
  Descriptor lock_;
  Fleet fleet_;
  ListeningClock clock_;
  Custody custody_;
  World world_;
  int number_ = 0;
  int resets_ = 0;
  int resets_in_vain_ = 0;
  std::string last_culprit_;
  /// Set if the job cannot leave it.
  std::string only_host_;
};

}  // namespace

Outcome run_elastic(const Options& options, const std::string& payload, Terminal& terminal) {
  return ElasticJob(options, terminal).run(payload);
}

}  // namespace roundel::launcher
