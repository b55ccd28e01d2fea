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

/// Which hosts are listed, which of them answer, and which rest after a failure.
class Fleet {
 public:
  Fleet(const Options& options, const detail::Config& config, Console& console);
  Fleet(const Fleet&) = delete;
  Fleet& operator=(const Fleet&) = delete;
  ~Fleet();

  /// Those in `kept` keep their wardens though they are no longer listed. Gives the hosts that have
  /// been let go.
  Words poll(Time now, const Words& kept);
  /// After a failure, every host must show that it is still there.
  void probe();
  void dismiss(int world);
  /// Leaves the host out for a while. It keeps its commits.
  void rest(const std::string& host, std::string_view reason);

  /// Those that can take ranks now, in the order in which they were first listed.
  [[nodiscard]] std::vector<Host> usable() const;
  [[nodiscard]] int listed_slots() const;
  [[nodiscard]] bool answers(const std::string& host) const;
  /// Whether no answer is worth waiting for.
  [[nodiscard]] bool is_settled() const;
  /// The folder that the host's warden keeps.
  [[nodiscard]] std::string memory_of(const std::string& host) const;

 private:
  struct Member {
    /// No slots if it is not listed.
    Host host;
    std::string token;
    std::unique_ptr<Warden> warden{};
    Time rests_until{};
    Time last_rest{};
  };

  void list(const std::vector<Host>& hosts);
  void poll(Member& member);

  const Options* options_;
  Console* console_;
  Warden::Timeouts timeouts_;
  std::optional<Discovery> discovery_;
  std::vector<Member> members_;
  std::map<std::string, std::size_t> indices_;
  std::vector<std::unique_ptr<Warden>> released_;
  Time now_{};
};

}  // namespace roundel::launcher
