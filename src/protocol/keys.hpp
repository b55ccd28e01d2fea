// An operation is negotiated under a *key*: the *scope* of its process set, and then its name. A
// scope lists the set's ranks, so any rank can count requests for a set that it has never seen, and
// adding or removing a set needs no agreement. The scope of all ranks is empty.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::detail {

/// Users' names may not contain this byte, so they cannot collide with scopes or internal names.
constexpr char kKeyMark = '\0';
constexpr std::string_view kJoinKey{"\0join", 5};

/// `ranks` must ascend. Evenly spaced ranks are stored as one run, so the usual sets have short
/// scopes.
std::string scope_for(std::span<const int> ranks);
/// In ascending order.
std::vector<int> members_of(std::string_view scope, int job_size);

inline std::string_view scope_of(std::string_view key) {
  const bool scoped = key.size() > 1 && key[0] == kKeyMark && key[1] == '[';
  return key.substr(0, scoped ? key.find(']') + 1 : 0);
}
inline std::string_view name_of(std::string_view key) { return key.substr(scope_of(key).size()); }

/// The name of a process set's n-th unnamed operation.
std::string serial_name(std::uint64_t serial);
/// Returns "#3" for that name, and nothing for another.
std::string_view serial_of(std::string_view name);

}  // namespace roundel::detail
