#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/process/job_spec.hpp"

// These throw an Error that says where the text is wrong.
namespace roundel::launcher {

constexpr int kMaxRanks = 65536;
constexpr std::size_t kMaxHostfileSize = std::size_t{4} << 20;

/// Parses "a:2,b". The slots of a repeated host add up. Error messages start with `source`.
std::vector<HostInfo> parse_host_list(std::string_view list, const std::string& source = "--hosts");

std::vector<HostInfo> read_hostfile(const std::string& path);

/// Reads the output of a discovery script, which may list none. A repeated line counts once.
std::vector<HostInfo> parse_discovered(const std::string& text, int default_slots);

/// The total number of slots, capped at kMaxRanks.
int slots_of(const std::vector<HostInfo>& hosts);

/// Returns the slots that the given number of ranks fill, in host order.
std::vector<HostInfo> fill(std::vector<HostInfo> hosts, int ranks);

}  // namespace roundel::launcher
