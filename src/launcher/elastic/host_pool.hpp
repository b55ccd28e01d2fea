#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launcher/elastic/discovery.hpp"
#include "launcher/elastic/host_agent.hpp"
#include "util/config.hpp"

namespace roundel::launcher {

/// Tracks which hosts are listed, which of them answer, and which are in a cooldown after a
/// failure.
class HostPool {
 public:
  HostPool(const Options& options, const detail::Config& config, Console& console);
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;
  ~HostPool();

  /// Hosts in `kept` keep their agents even if they are no longer listed. Returns the hosts that
  /// were released.
  Words poll(Time now, const Words& kept);
  /// Asks every host to confirm that it is still reachable. Call it after a failure.
  void probe();
  void request_exit(int world);
  void prepare_to_suspend() const;
  /// Leaves the host out for a while. It keeps its commits.
  void start_cooldown(const std::string& host, std::string_view reason);

  /// The hosts that can take ranks now, in the order in which they were first listed.
  [[nodiscard]] std::vector<HostInfo> usable() const;
  [[nodiscard]] int listed_slots() const;
  [[nodiscard]] bool answers(const std::string& host) const;
  /// Whether the launcher can stop waiting for hosts to answer.
  [[nodiscard]] bool is_settled() const;
  /// The shared-memory folder in which the host's agent keeps commits.
  [[nodiscard]] std::string memory_of(const std::string& host) const;

 private:
  struct Member {
    /// It has no slots while it is not listed.
    HostInfo host;
    std::string token;
    std::unique_ptr<HostAgent> agent{};
    Time cooldown_until{};
    Time last_cooldown{};
  };

  void list(const std::vector<HostInfo>& hosts);
  void poll(Member& member);

  const Options* options_;
  Console* console_;
  HostAgent::Timeouts timeouts_;
  std::optional<Discovery> discovery_;
  std::vector<Member> members_;
  std::map<std::string, std::size_t> indices_;
  std::vector<std::unique_ptr<HostAgent>> released_;
  Time now_{};
};

}  // namespace roundel::launcher
