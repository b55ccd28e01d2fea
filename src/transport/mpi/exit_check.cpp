#include "transport/mpi/exit_check.hpp"

#include <map>
#include <mutex>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace roundel::detail {
namespace {

constexpr int kMostListed = 3;

struct KeptValues {
  std::mutex mutex;
  std::map<std::string, std::pair<std::vector<std::string>, std::vector<FinalValue>>> by_owner;
};

// Never destroyed, since exit handlers use it.
KeptValues& kept() {
  static auto& instance = *new KeptValues;
  return instance;
}

/// Names the ranks whose value differs from the first holder's. Returns "" if there are none.
std::string describe(const std::string& label, const std::vector<FinalValue>& holders) {
  std::vector<std::int64_t> alike;
  std::vector<std::int64_t> others;
  for (const FinalValue& holder : holders) {
    const bool agrees = is_within_rounding(holder.projection, holders.front().projection);
    (agrees ? alike : others).push_back(holder.rank);
  }
  if (others.empty()) return {};
  return fmt::format("  '{}': ranks {} differ from ranks {}\n", label, others, alike);
}

}  // namespace

void keep_for_exit(const std::string& owner, std::vector<std::string> labels,
                   std::vector<FinalValue> values) {
  const std::lock_guard lock(kept().mutex);
  kept().by_owner[owner] = {std::move(labels), std::move(values)};
}

std::vector<FinalValue> kept_values() {
  const std::lock_guard lock(kept().mutex);
  std::vector<FinalValue> all;
  for (const auto& [owner, entry] : kept().by_owner) {
    all.insert(all.end(), entry.second.begin(), entry.second.end());
  }
  return all;
}

std::string describe_drift(const std::vector<FinalValue>& everyones) {
  std::map<std::uint64_t, std::vector<FinalValue>> by_key;
  for (const FinalValue& value : everyones) by_key[value.key].push_back(value);

  const std::lock_guard lock(kept().mutex);
  std::string lines;
  int count = 0;
  for (const auto& [owner, entry] : kept().by_owner) {
    const auto& [labels, values] = entry;
    for (std::size_t index = 0; index < values.size(); ++index) {
      const std::string line = describe(labels[index], by_key[values[index].key]);
      if (!line.empty() && ++count <= kMostListed) lines += line;
    }
  }
  if (count == 0) return {};
  if (count > kMostListed) lines += fmt::format("  ... and {} more\n", count - kMostListed);
  return fmt::format(
      "Mirrored variables have drifted apart by the end of training:\n{}Some ranks have probably "
      "loaded or changed weights without a mirror() afterwards. ROUNDEL_VERIFY_EVERY=1 finds the "
      "step. In PyTorch, a write through .data also counts as drift: to change weights on one rank "
      "after training, write under no_grad()",
      lines);
}

}  // namespace roundel::detail
