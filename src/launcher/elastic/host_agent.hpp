#pragma once

#include <optional>
#include <string>

#include "launcher/cli/options.hpp"

namespace roundel::launcher {

/// The launcher's end of the line to the process that keeps a host's commits. A host counts as
/// there while its host agent answers. Destroying this ends the host agent, and its commits go.
class HostAgent {
 public:
  struct Timeouts {
    /// For the first answer, and for each later one.
    Time start;
    Time silence;
    /// After which the far end gives up.
    Time abandonment;
  };

  HostAgent(const Options& options, const std::string& host, const std::string& token,
         Timeouts timeouts, Time now);
  HostAgent(const HostAgent&) = delete;
  HostAgent& operator=(const HostAgent&) = delete;
  ~HostAgent();

  /// Gives what has become of the host, once it is gone.
  std::optional<std::string> poll(Time now);
  /// It is not confirmed until it has answered again.
  void probe();
  /// Has the ranks of this world leave at their next commit.
  void request_exit(int world);
  /// Begins the end, which the destructor waits for.
  void disconnect() { line_.writer.close(); }

  [[nodiscard]] bool is_ready() const { return is_ready_; }
  [[nodiscard]] bool is_confirmed() const { return is_confirmed_; }
  [[nodiscard]] Time started() const { return started_; }

 private:
  void send(std::string_view bytes) const;

  Timeouts timeouts_;
  Pipe line_;
  /// Heartbeats, and what ssh or the host agent complains of.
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
