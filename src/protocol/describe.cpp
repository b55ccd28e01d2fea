#include "protocol/describe.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace roundel::detail {
namespace {

// Users' names may not contain this character.
constexpr char kSerialMark = '\0';

std::string_view name_of(Collective collective) {
  switch (collective) {
    case Collective::Allreduce: return "allreduce";
    case Collective::Broadcast: return "broadcast";
    case Collective::Allgather: return "allgather";
    case Collective::Barrier: return "barrier";
  }
  return "operation";
}

std::string label(std::string_view kind, std::string_view name) {
  if (name.empty()) return std::string(kind);
  if (name.front() == kSerialMark) return fmt::format("unnamed {} #{}", kind, name.substr(1));
  return fmt::format("{} '{}'", kind, name);
}

std::string shape_of(const Signature& signature) {
  const std::string extents = fmt::format("{}", fmt::join(signature.shape, ", "));
  if (signature.collective != Collective::Allgather) return fmt::format("[{}]", extents);
  return signature.shape.empty() ? "[*]" : fmt::format("[*, {}]", extents);
}

struct Field {
  std::string_view name;
  std::string (*value)(const Signature&);
};

constexpr Field kCollectiveField{
    "collective", [](const Signature& s) { return std::string(name_of(s.collective)); }};

constexpr std::array<Field, 6> kFields{{
    {"shape", shape_of},
    {"dtype", [](const Signature& s) { return std::string(to_string(s.reduction.dtype)); }},
    {"op", [](const Signature& s) { return std::string(to_string(s.reduction.op)); }},
    {"prescale", [](const Signature& s) { return fmt::to_string(s.reduction.prescale); }},
    {"postscale", [](const Signature& s) { return fmt::to_string(s.reduction.postscale); }},
    {"root", [](const Signature& s) { return fmt::to_string(s.root); }},
}};

/// Gives "dtype is int8 on rank 0, bool on rank 1", or nothing if all agree on the field.
std::string describe_field(const Field& field, const std::vector<Faction>& factions) {
  std::map<std::string, std::vector<int>> holders;
  for (const Faction& faction : factions) {
    std::vector<int>& ranks = holders[field.value(faction.signature)];
    ranks.insert(ranks.end(), faction.ranks.begin(), faction.ranks.end());
  }
  if (holders.size() < 2) return {};

  std::map<int, std::string> by_lowest_rank;
  for (const auto& [value, ranks] : holders) {
    by_lowest_rank[*std::min_element(ranks.begin(), ranks.end())] =
        fmt::format("{} on {}", value, describe_ranks(ranks));
  }
  std::string text = fmt::format("{} is ", field.name);
  for (const auto& [rank, part] : by_lowest_rank) {
    text += rank == by_lowest_rank.begin()->first ? part : " but " + part;
  }
  return text;
}

}  // namespace

std::string serial_name(std::uint64_t serial) {
  std::string name(1, kSerialMark);
  return name.append(fmt::format_int(serial).c_str());
}

std::string describe_operation(Collective collective, std::string_view name) {
  return label(name_of(collective), name);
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

std::string describe_mismatch(std::string_view name, const std::vector<Faction>& factions) {
  // The other fields of different collectives are not comparable.
  if (const std::string kinds = describe_field(kCollectiveField, factions); !kinds.empty()) {
    return fmt::format("Mismatched {}: {}", label("operation", name), kinds);
  }
  std::vector<std::string> differences;
  for (const Field& field : kFields) {
    if (std::string text = describe_field(field, factions); !text.empty()) {
      differences.push_back(std::move(text));
    }
  }
  return fmt::format("Mismatched {}: {}",
                     describe_operation(factions.front().signature.collective, name),
                     fmt::join(differences, "; "));
}

}  // namespace roundel::detail
