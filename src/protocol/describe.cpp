#include "protocol/describe.hpp"

#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "protocol/keys.hpp"

namespace roundel::detail {
namespace {

/// Limits the message, since all of a group's tensors could differ.
constexpr std::size_t kMaxDifferences = 8;

std::string label(std::string_view kind, std::string_view key) {
  const std::string_view name = name_of(key);
  std::string text(kind);
  if (!serial_of(name).empty()) {
    text = fmt::format("unnamed {} {}", kind, serial_of(name));
  } else if (!name.empty() && name != kJoinKey) {
    text = fmt::format("{} '{}'", kind, name);
  }
  return scope_of(key).empty() ? text
                               : text + " among " + describe_ranks(members_of(scope_of(key), 0));
}

std::string shape_of(const Signature& signature, std::size_t tensor) {
  const auto& shape = signature.tensors[tensor].shape;
  const std::string extents = fmt::format("{}", fmt::join(shape, ", "));
  const Collective collective = signature.action.collective;
  if (collective != Collective::Allgather && collective != Collective::Alltoall) {
    return fmt::format("[{}]", extents);
  }
  return shape.empty() ? "[*]" : fmt::format("[*, {}]", extents);
}

/// Returns "dtype is int8 on rank 0, bool on rank 1", or nothing if all agree on the field.
std::string describe_field(std::string_view field,
                           const std::vector<MismatchGroup>& mismatch_groups, auto&& value_of) {
  std::map<std::string, std::vector<int>> holders;
  for (const MismatchGroup& mismatch_group : mismatch_groups) {
    std::vector<int>& ranks = holders[fmt::to_string(value_of(mismatch_group.signature))];
    ranks.insert(ranks.end(), mismatch_group.ranks.begin(), mismatch_group.ranks.end());
  }
  if (holders.size() < 2) return {};

  std::map<int, std::string> by_lowest_rank;
  for (const auto& [value, ranks] : holders) {
    by_lowest_rank[*std::min_element(ranks.begin(), ranks.end())] =
        fmt::format("{} on {}", value, describe_ranks(ranks));
  }
  std::string text = fmt::format("{} is ", field);
  for (const auto& [rank, part] : by_lowest_rank) {
    text += rank == by_lowest_rank.begin()->first ? part : " but " + part;
  }
  return text;
}

}  // namespace

std::string describe_operation(Collective collective, std::string_view key) {
  return label(to_string(collective), key);
}

std::string describe_ranks(std::vector<int> ranks) {
  std::sort(ranks.begin(), ranks.end());
  std::vector<std::string> runs;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last - first < 2) last = first;
    runs.push_back(last == first ? fmt::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
    first = last + 1;
  }
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(runs, ", "));
}

std::string describe_mismatch(std::string_view key,
                              const std::vector<MismatchGroup>& mismatch_groups) {
  using S = const Signature&;
  std::vector<std::string> differences;
  const auto differs = [&](std::string_view field, auto&& value_of) {
    std::string text = describe_field(field, mismatch_groups, value_of);
    if (text.empty()) return false;
    if (differences.size() < kMaxDifferences) differences.push_back(std::move(text));
    return true;
  };
  // The other fields of different collectives are not comparable.
  if (differs("collective", [](S s) { return to_string(s.action.collective); })) {
    return fmt::format("Mismatched {}: {}", label("operation", key), differences.front());
  }
  const Signature& first = mismatch_groups.front().signature;
  if (!differs("number of tensors", [](S s) { return s.tensors.size(); })) {
    for (std::size_t index = 0; index < first.tensors.size(); ++index) {
      const std::string which = first.tensors.size() > 1 ? fmt::format(" of tensor {}", index) : "";
      differs("shape" + which, [&](S s) { return shape_of(s, index); });
      differs("dtype" + which, [&](S s) { return to_string(s.tensors[index].dtype); });
    }
  }
  if (differs("device", [](S s) { return to_string(s.action.device); })) {
    differences.back() += ": move the tensor to one kind of device on all ranks";
  }
  differs("op", [](S s) { return to_string(s.action.op); });
  differs("prescale", [](S s) { return s.action.prescale; });
  differs("postscale", [](S s) { return s.action.postscale; });
  differs("compression", [](S s) { return to_string(s.action.compression); });
  differs("root", [](S s) { return s.action.root; });
  return fmt::format("Mismatched {}: {}", describe_operation(first.action.collective, key),
                     fmt::join(differences, "; "));
}

}  // namespace roundel::detail
