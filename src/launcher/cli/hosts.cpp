#include "launcher/cli/hosts.hpp"

#include <algorithm>
#include <map>
#include <set>

#include <boost/algorithm/string.hpp>

#include "launcher/cli/parse.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using detail::refuse;

constexpr std::size_t kMaxNameLength = 253;
constexpr std::string_view kForms = "write 'host', 'host:4' or 'host slots=4'";

/// A name that passes has no special meaning to ssh's options, a shell, or mpiexec's hostfile.
void check_name(const std::string& name) {
  if (name.empty()) refuse("the host's name is missing: {}", kForms);
  if (name.find('@') != std::string::npos) {
    refuse("{} is not a host name: set the user in ~/.ssh/config", in_quotes(name));
  }
  const auto fits = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
  };
  if (name.front() == '-' || name.size() > kMaxNameLength ||
      !std::all_of(name.begin(), name.end(), fits)) {
    refuse(
        "{} is not a host name: that has up to {} letters, digits, '.', '_' and '-', and no '-' "
        "first",
        in_quotes(name), kMaxNameLength);
  }
}

HostInfo parse_entry(const std::string& entry, int slots) {
  const std::size_t name_end = std::min(entry.find_first_of(": \t"), entry.size());
  HostInfo host{entry.substr(0, name_end), slots};
  check_name(host.name);
  const std::string rest = boost::trim_copy(entry.substr(name_end));
  if (rest.empty()) return host;

  const std::size_t mark = rest.starts_with(':') ? 0 : rest.find('=');
  if (mark == std::string::npos) refuse("{} follows the host's name: {}", in_quotes(rest), kForms);
  if (const std::string key = boost::trim_copy(rest.substr(0, mark));
      !rest.starts_with(':') && !boost::iequals(key, "slots")) {
    const std::string hint = suggestion(key, {"slots"});
    refuse("{} is not a key{}", in_quotes(key), hint.empty() ? fmt::format(": {}", kForms) : hint);
  }
  const std::string count = boost::trim_copy(rest.substr(mark + 1));
  if (const std::size_t gap = count.find_first_of(" \t"); gap != std::string::npos) {
    refuse("{} follows the slots: {}", in_quotes(boost::trim_copy(count.substr(gap))), kForms);
  }
  host.slots = parse_count("the slots", count, kMaxRanks);
  return host;
}

class HostList {
 public:
  explicit HostList(int default_slots = 1) : default_slots_(default_slots) {}

  void add(const std::string& place, std::string entry) {
    boost::trim(entry);
    if (entry.empty()) return;
    try {
      const HostInfo host = parse_entry(entry, default_slots_);
      const auto [known, is_new] = indices_.emplace(boost::to_lower_copy(host.name), hosts_.size());
      if (is_new) hosts_.push_back({host.name, 0});
      int& slots = hosts_[known->second].slots;
      slots = std::min(slots + host.slots, kMaxRanks);
    } catch (const Error& error) {
      refuse("{}: {}", place, error.what());
    }
  }

  [[nodiscard]] bool is_empty() const { return hosts_.empty(); }

  std::vector<HostInfo> take(std::string_view source) {
    if (hosts_.empty()) refuse("{}: there is no host in it", source);
    return std::move(hosts_);
  }

 private:
  int default_slots_;
  std::vector<HostInfo> hosts_;
  std::map<std::string, std::size_t> indices_;
};

/// Calls `take(number, line)`, without the line's comment.
void for_each_line(const std::string& text, auto&& take) {
  for (std::size_t start = 0, number = 1; start < text.size(); ++number) {
    const std::size_t end = std::min(text.find_first_of("\r\n", start), text.size());
    const std::string line = text.substr(start, end - start);
    take(number, line.substr(0, line.find('#')));
    start = end + (text.compare(end, 2, "\r\n") == 0 ? 2 : 1);
  }
}

}  // namespace

std::vector<HostInfo> parse_host_list(std::string_view list, const std::string& source) {
  Words entries;
  boost::split(entries, list, boost::is_any_of(","));
  HostList hosts;
  for (const std::string& entry : entries) hosts.add(source, entry);
  return hosts.take(source);
}

std::vector<HostInfo> read_hostfile(const std::string& path) {
  HostList hosts;
  for_each_line(read_text_file("hostfile", path, kMaxHostfileSize),
                [&](std::size_t number, const std::string& line) {
                  hosts.add(fmt::format("{}:{}", path, number), line);
                });
  return hosts.take(path);
}

std::vector<HostInfo> parse_discovered(const std::string& text, int default_slots) {
  HostList hosts(default_slots);
  std::set<std::string> seen;
  for_each_line(without_byte_order_mark(text), [&](std::size_t number, const std::string& line) {
    if (seen.insert(boost::trim_copy(line)).second) hosts.add(fmt::format("line {}", number), line);
  });
  return hosts.is_empty() ? std::vector<HostInfo>{} : hosts.take({});
}

int slots_of(const std::vector<HostInfo>& hosts) {
  int slots = 0;
  for (const HostInfo& host : hosts) slots = std::min(slots + host.slots, kMaxRanks);
  return slots;
}

std::vector<HostInfo> fill(std::vector<HostInfo> hosts, int ranks) {
  int left = ranks;
  for (HostInfo& host : hosts) {
    host.slots = std::min(host.slots, left);
    left -= host.slots;
  }
  if (left > 0) {
    refuse(
        "too few slots: -np is {}, and the hosts have {}, so rank {} has no host. A host without a "
        "number has one slot",
        ranks, ranks - left, ranks - left);
  }
  std::erase_if(hosts, [](const HostInfo& host) { return host.slots == 0; });
  return hosts;
}

}  // namespace roundel::launcher
