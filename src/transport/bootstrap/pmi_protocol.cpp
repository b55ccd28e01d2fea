#include "transport/bootstrap/pmi_protocol.hpp"

#include <algorithm>
#include <map>

#include <fmt/format.h>

namespace roundel::detail {
namespace {

/// MPICH reads lines of up to 1024 bytes, and the line needs room for other fields too.
constexpr std::size_t kLongestMapping = 900;

/// The value of PMI_process_mapping: blocks of (first host, hosts, ranks on each).
std::string process_mapping(const std::vector<int>& hosts) {
  struct Block {
    int first;
    int hosts;
    int ranks;
  };
  std::vector<Block> blocks;
  for (auto run = hosts.begin(); run != hosts.end();) {
    const auto end = std::find_if(run, hosts.end(), [&](int host) { return host != *run; });
    const auto ranks = static_cast<int>(end - run);
    if (!blocks.empty() && blocks.back().ranks == ranks &&
        blocks.back().first + blocks.back().hosts == *run) {
      ++blocks.back().hosts;
    } else {
      blocks.push_back({*run, 1, ranks});
    }
    run = end;
  }
  std::string text = "(vector";
  for (const Block& block : blocks)
    text += fmt::format(",({},{},{})", block.first, block.hosts, block.ranks);
  return text + ")";
}

}  // namespace

std::string pmi_field(std::string_view line, std::string_view key) {
  const std::string words = fmt::format(" {} ", line);
  const std::size_t found = words.find(fmt::format(" {}=", key));
  if (found == std::string::npos) return {};
  const std::size_t start = found + key.size() + 2;
  return words.substr(start, words.find(' ', start) - start);
}

bool is_pmi_barrier(std::string_view request) {
  const std::string command = pmi_field(request, "cmd");
  return command == "barrier_in" || command == "finalize";
}

std::string pmi_reply(std::string_view request, const PmiJob& job, KeyValueStore& values) {
  const std::string command = pmi_field(request, "cmd");
  if (command == "init") return "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0";
  if (command == "get_maxes") return "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024";
  if (command == "get_appnum") return "cmd=appnum appnum=0";
  if (command == "get_universe_size") return fmt::format("cmd=universe_size size={}", job.size);
  if (command == "get_my_kvsname") return "cmd=my_kvsname kvsname=roundel_" + job.name;
  if (command == "barrier_in") return "cmd=barrier_out";
  if (command == "finalize") return "cmd=finalize_ack";
  if (command == "put") {
    values.set(pmi_field(request, "key"), pmi_field(request, "value"));
    return "cmd=put_result rc=0 msg=success";
  }
  if (command == "get") {
    const std::optional<std::string> value = values.get(pmi_field(request, "key"));
    return value ? "cmd=get_result rc=0 msg=success value=" + *value
                 : "cmd=get_result rc=-1 msg=key_not_found value=unknown";
  }
  return fmt::format("cmd={}_result rc=-1 msg=not_supported", command);
}

void publish_hosts(const std::vector<std::string>& machines, KeyValueStore& values) {
  std::map<std::string, int> numbers;
  std::vector<int> hosts;
  hosts.reserve(machines.size());
  for (const std::string& machine : machines)
    hosts.push_back(numbers.emplace(machine, static_cast<int>(numbers.size())).first->second);
  // Without it, MPICH compares the names of the hosts.
  if (const std::string mapping = process_mapping(hosts); mapping.size() <= kLongestMapping)
    values.set("PMI_process_mapping", mapping);
}

}  // namespace roundel::detail
