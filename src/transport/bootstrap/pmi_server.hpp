#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::detail {

/// Answers PMI-1, the protocol in which MPICH asks its launcher for a key-value store and a
/// barrier. Requests and replies are lines of `cmd=NAME key=value ...`. It does no I/O itself.
class PmiServer {
 public:
  using Send = std::function<void(int rank, const std::string& line)>;

  /// `hosts` numbers each rank's host, in the order of first appearance. `name` must be the job's
  /// alone, since MPICH names its shared memory after it.
  PmiServer(const std::vector<int>& hosts, std::string name, Send send);

  void take(int rank, std::string_view request);
  /// Whether the rank has finalized, or has been removed.
  [[nodiscard]] bool is_gone(int rank) const { return states_[rank] == State::Gone; }
  /// No barrier waits for this rank any more.
  void remove(int rank);

 private:
  void release_waiting_ranks();

  enum class State : std::uint8_t { Running, InBarrier, Finalizing, Gone };

  std::string name_;
  Send send_;
  std::vector<State> states_;
  int running_;
  std::map<std::string, std::string> values_;
};

/// Returns the value of `key` in such a line, or an empty string.
std::string pmi_field(std::string_view line, std::string_view key);

}  // namespace roundel::detail
