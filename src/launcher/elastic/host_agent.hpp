#pragma once

#include <optional>
#include <string>

#include "launcher/cli/options.hpp"

namespace roundel::launcher {

/// The launcher's connection to the agent process that keeps a host's commits. A host counts as
/// available while its agent answers. Destroying this ends the agent, which deletes the commits.
class HostAgent {
 public:
  struct Timeouts {
    /// The limits for the first answer, and for each later one.
    Time start;
    Time silence;
    /// The agent exits if it hears nothing from the launcher for this long.
    Time launcher_silence;
  };

  HostAgent(const Options& options, const std::string& host, const std::string& token,
            Timeouts timeouts, Time now);
  HostAgent(const HostAgent&) = delete;
  HostAgent& operator=(const HostAgent&) = delete;
  ~HostAgent();

  /// Returns what happened to the host, once it is lost.
  std::optional<std::string> poll(Time now);
  /// Clears is_confirmed() until the agent answers again.
  void probe();
  /// Tells the ranks of this world to exit at their next commit.
  void request_exit(int world);
  /// Tells the agent to keep its commits however long the next heartbeat takes.
  void prepare_to_suspend() const;
  /// Tells the agent to exit. The destructor waits for that.
  void disconnect() { line_.writer.close(); }

  [[nodiscard]] bool is_ready() const { return is_ready_; }
  [[nodiscard]] bool is_confirmed() const { return is_confirmed_; }
  [[nodiscard]] Time started() const { return started_; }

 private:
  void send(std::string_view bytes) const;

  Timeouts timeouts_;
  Pipe line_;
  /// Carries heartbeats, and error messages from ssh or the agent.
  Pipe answers_;
  pid_t process_ = 0;
  std::string said_;
  Time started_;
  Time last_heard_;
  Time last_sent_{};
  bool is_ready_ = false;
  bool is_confirmed_ = false;
};

}  // namespace roundel::launcher
