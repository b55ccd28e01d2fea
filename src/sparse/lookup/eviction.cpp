#include "sparse/lookup/eviction.hpp"

#include <algorithm>
#include <array>

namespace roundel::sparse::detail {
namespace {

// Evicting and sweeping read all records, so they are done for many keys at once.
constexpr std::int64_t kEvictedShare = 16;
constexpr std::int64_t kSweepsInALifetime = 8;
constexpr std::int64_t kCandidatesPerRow = 8;

/// The key with the lowest priority is evicted first. No two keys have the same.
using EvictionPriority = std::array<std::uint64_t, 3>;

EvictionPriority priority_of(const Record& record, Retention::Eviction eviction) {
  const auto seen = static_cast<std::uint64_t>(record.last_seen);
  const auto count = static_cast<std::uint64_t>(record.sightings);
  const std::uint64_t lot = scramble(static_cast<std::uint64_t>(record.key));
  if (eviction == Retention::Eviction::LeastRecent) return {seen, count, lot};
  return {count, seen, lot};
}

class GlobalSum {
 public:
  GlobalSum(const CommandExchange& commands, const TableState& table)
      : commands_(commands), counts_(table.owners().counts()) {}

  std::int64_t operator()(std::int64_t own) const {
    double total = counts_ ? static_cast<double>(own) : 0;
    commands_.add_up({&total, 1});
    return static_cast<std::int64_t>(total);
  }

 private:
  const CommandExchange& commands_;
  bool counts_;
};

/// Finds, bit by bit, the priority that exactly `count` keys of all ranks lie below.
EvictionPriority cut_off(const GlobalSum& total, const KeyIndex& keys, Retention::Eviction eviction,
                         std::int64_t count) {
  std::vector<EvictionPriority> lowest;
  lowest.reserve(keys.size());
  for (const Record& record : keys.records()) lowest.push_back(priority_of(record, eviction));
  const auto end = lowest.begin() + std::min(count + 1, keys.size());
  std::nth_element(lowest.begin(), end, lowest.end());
  std::sort(lowest.begin(), end);

  EvictionPriority cut{};
  for (std::uint64_t& word : cut) {
    for (std::uint64_t bit = std::uint64_t{1} << 63; bit != 0; bit >>= 1) {
      word |= bit;
      const std::int64_t below = total(std::lower_bound(lowest.begin(), end, cut) - lowest.begin());
      if (below == count) return cut;
      if (below > count) word ^= bit;
    }
  }
  return cut;
}

void trim(const GlobalSum& total, TableState& table, const KeyIndex& keys, std::int64_t capacity,
          decltype(&TableState::erase_residents_if) erase_if) {
  if (total(keys.size()) <= capacity) return;
  table.sweep_expired_keys();
  const std::int64_t excess = total(keys.size()) - capacity;
  if (excess <= 0) return;
  const Retention::Eviction eviction = table.options().retention.eviction;
  const EvictionPriority cut = cut_off(total, keys, eviction, excess + capacity / kEvictedShare);
  (table.*erase_if)([&](const Record& record) { return priority_of(record, eviction) < cut; });
}

}  // namespace

void evict(const CommandExchange& commands, TableState& table) {
  const Retention& retention = table.options().retention;
  if (table.steps % (retention.expire_after / kSweepsInALifetime + 1) == 0) {
    table.sweep_expired_keys();
  }
  if (retention.capacity == 0) return;
  const GlobalSum total(commands, table);
  trim(total, table, table.residents(), retention.capacity, &TableState::erase_residents_if);
  if (retention.admit_after == 1) return;
  const std::int64_t most = std::min(retention.capacity, INT64_MAX / kCandidatesPerRow);
  trim(total, table, table.candidates(), most * kCandidatesPerRow,
       &TableState::erase_candidates_if);
}

}  // namespace roundel::sparse::detail
