#include "os/slurm.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "util/fail.hpp"
#include "util/number.hpp"

namespace roundel::detail {
namespace {

using Names = std::vector<std::string>;

constexpr std::size_t kMostHosts = 65536;
constexpr std::size_t kLongestName = 253;
constexpr std::size_t kLongestShown = 80;

[[noreturn]] void refuse_list(std::string_view list, std::string_view kind, const Error& cause) {
  refuse("'{}{}' is not a Slurm list of {}: {}", list.substr(0, kLongestShown),
         list.size() > kLongestShown ? "..." : "", kind, cause.what());
}

void check_host_count(std::uint64_t count) {
  if (count > kMostHosts) refuse("it has more than {} hosts", kMostHosts);
}

/// Splits at the commas that are outside brackets.
std::vector<std::string_view> entries_of(std::string_view list) {
  std::vector<std::string_view> entries;
  std::size_t start = 0;
  bool in_brackets = false;
  for (std::size_t index = 0; index < list.size(); ++index) {
    const char letter = list[index];
    if (letter == '[' || letter == ']') {
      if (in_brackets == (letter == '[')) refuse("its brackets do not pair up");
      in_brackets = !in_brackets;
    } else if (letter == ',' && !in_brackets) {
      entries.push_back(list.substr(start, index - start));
      start = index + 1;
    }
  }
  if (in_brackets) refuse("its brackets do not pair up");
  entries.push_back(list.substr(start));
  return entries;
}

/// Expands what is between two brackets. A range's numbers are at least as wide as its first.
Names expand_ranges(std::string_view ranges) {
  Names numbers;
  for (const std::string_view range : entries_of(ranges)) {
    const std::size_t width = std::min(range.find('-'), range.size());
    const auto first = parse_number<std::uint32_t>(range.substr(0, width));
    const auto last =
        width == range.size() ? first : parse_number<std::uint32_t>(range.substr(width + 1));
    if (!first || !last || *first > *last || width > kLongestName)
      refuse("brackets must hold numbers and rising ranges, as in n[1,3-5]");
    check_host_count(numbers.size() + std::uint64_t{*last - *first} + 1);
    for (std::uint64_t number = *first; number <= *last; ++number)
      numbers.push_back(fmt::format("{:0{}}", number, width));
  }
  return numbers;
}

Names join_each(const Names& starts, const Names& ends) {
  check_host_count(starts.size() * ends.size());
  Names names;
  for (const std::string& start : starts) {
    for (const std::string& end : ends) {
      if (names.emplace_back(start + end).size() > kLongestName)
        refuse("a name has more than {} letters", kLongestName);
    }
  }
  return names;
}

Names expand_entry(std::string_view entry) {
  if (entry.empty()) refuse("a name is missing");
  Names names{""};
  while (!entry.empty()) {
    if (entry.starts_with('[')) {
      const std::size_t end = entry.find(']');
      names = join_each(names, expand_ranges(entry.substr(1, end - 1)));
      entry.remove_prefix(end + 1);
    } else {
      const std::string text(entry.substr(0, entry.find('[')));
      names = join_each(names, {text});
      entry.remove_prefix(text.size());
    }
  }
  return names;
}

}  // namespace

std::vector<std::string> expand_slurm_hosts(std::string_view list) try {
  Names hosts;
  for (const std::string_view entry : entries_of(list)) {
    const Names names = expand_entry(entry);
    check_host_count(hosts.size() + names.size());
    hosts.insert(hosts.end(), names.begin(), names.end());
  }
  return hosts;
} catch (const Error& error) {
  refuse_list(list, "hosts", error);
}

std::vector<int> expand_slurm_counts(std::string_view list) try {
  std::vector<int> counts;
  for (const std::string_view entry : entries_of(list)) {
    const std::size_t mark = entry.ends_with(')') ? entry.find("(x") : std::string_view::npos;
    const auto count = parse_number<std::uint32_t>(entry.substr(0, mark));
    const auto repeats = parse_number<std::uint32_t>(
        mark == std::string_view::npos ? "1" : entry.substr(mark + 2, entry.size() - mark - 3));
    if (!count || !repeats || *count > kMostHosts || *repeats == 0)
      refuse("it must look like 4(x2),3, with numbers up to {}", kMostHosts);
    check_host_count(counts.size() + std::uint64_t{*repeats});
    counts.insert(counts.end(), *repeats, static_cast<int>(*count));
  }
  return counts;
} catch (const Error& error) {
  refuse_list(list, "counts", error);
}

}  // namespace roundel::detail
