#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "transport/bootstrap/pmi_protocol.hpp"

namespace roundel::detail {

/// Answers PMI for all ranks of a job, from its own memory. It does no I/O itself.
class PmiServer : KeyValueStore {
 public:
  using Send = std::function<void(int rank, const std::string& line)>;

  /// `machines` has a name for each rank.
  PmiServer(const std::vector<std::string>& machines, std::string job, Send send);

  void take(int rank, std::string_view request);
  /// Whether the rank has finalized, or has been removed.
  [[nodiscard]] bool is_gone(int rank) const { return states_[rank] == State::Gone; }
  /// No barrier waits for this rank any more.
  void remove(int rank);

 private:
  void set(const std::string& key, const std::string& value) final { values_[key] = value; }
  std::optional<std::string> get(const std::string& key) final;
  void release_waiting_ranks();

  enum class State : std::uint8_t { Running, InBarrier, Finalizing, Gone };

  PmiJob job_;
  Send send_;
  std::vector<State> states_;
  int running_;
  std::map<std::string, std::string> values_;
};

}  // namespace roundel::detail
