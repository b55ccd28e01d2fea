#include "protocol/keys.hpp"

#include <array>
#include <charconv>
#include <numeric>

#include <fmt/format.h>

namespace roundel::detail {

std::string scope_for(std::span<const int> ranks) {
  std::string scope{kKeyMark, '['};
  while (!ranks.empty()) {
    const int step = ranks.size() > 1 ? ranks[1] - ranks[0] : 1;
    std::size_t count = 1;
    while (count < ranks.size() && ranks[count] - ranks[count - 1] == step) ++count;
    scope += fmt::format("{} {} {} ", ranks[0], step, count);
    ranks = ranks.subspan(count);
  }
  return scope + ']';
}

std::vector<int> members_of(std::string_view scope, int job_size) {
  std::vector<int> ranks(scope.empty() ? job_size : 0);
  std::iota(ranks.begin(), ranks.end(), 0);
  for (std::size_t at = 2; at + 1 < scope.size();) {
    const auto next = [&] {
      int number = 0;
      at = std::from_chars(&scope[at], scope.data() + scope.size(), number).ptr - scope.data() + 1;
      return number;
    };
    const int first = next();
    const int step = next();
    for (int index = 0, count = next(); index < count; ++index)
      ranks.push_back(first + index * step);
  }
  return ranks;
}

std::string serial_name(std::uint64_t serial) {
  std::array<char, 22> name{kKeyMark, '#'};
  return {name.data(), std::to_chars(&name[2], name.data() + name.size(), serial).ptr};
}

std::string_view serial_of(std::string_view name) {
  return name.size() > 1 && name[0] == kKeyMark && name[1] == '#' ? name.substr(1) : "";
}

}  // namespace roundel::detail
