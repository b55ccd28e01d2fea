// PMI-1, the protocol in which MPICH asks its launcher for a key-value store and a barrier.
// Requests and replies are lines of `cmd=NAME key=value ...`.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::detail {

class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Returns nothing if the key is not set yet, without waiting for it.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

struct PmiJob {
  int size;
  /// Must be unique to the job, since MPICH names its shared memory after it.
  std::string name;
};

/// Returns the value of `key` in a line, or an empty string.
std::string pmi_field(std::string_view line, std::string_view key);

/// Whether the reply must wait until all ranks have asked. Finalizing counts as a barrier.
bool is_pmi_barrier(std::string_view request);

std::string pmi_reply(std::string_view request, const PmiJob& job, KeyValueStore& values);

/// Tells MPICH which ranks share a host. `machines` has a name for each rank.
void publish_hosts(const std::vector<std::string>& machines, KeyValueStore& values);

}  // namespace roundel::detail
