#include "sparse/routes.hpp"

#include <numeric>

#include "sparse/tensors.hpp"

namespace roundel::sparse::detail {

Routes::Routes(const TableState& table, std::span<const std::int64_t> ids) : numbers_(ids.size()) {
  if (ids.size() >= kNoKey) refuse("table '{}': a lookup takes under 2^32 ids", table.name());
  const TableOptions& options = table.options();
  boost::unordered_flat_map<std::int64_t, KeyNumber> seen(ids.size());
  keys_.reserve(ids.size());
  for (std::size_t at = 0; at < ids.size(); ++at) {
    if (ids[at] == options.padding) {
      numbers_[at] = kNoKey;
      continue;
    }
    const auto [entry, is_new] = seen.try_emplace(ids[at], keys_.size());
    if (is_new) keys_.push_back(ids[at]);
    numbers_[at] = entry->second;
  }
  for (const std::int64_t key : keys_) {
    if (options.rows && (key < 0 || key >= *options.rows)) {
      refuse("table '{}' has {} rows, and no id {}", table.name(), *options.rows, key);
    }
  }
  sort_by_owner(table.owners());
}

void Routes::sort_by_owner(const Owners& owners) {
  // Each key's owner, and then its new number.
  std::vector<KeyNumber> places(keys_.size());
  starts_.assign(owners.size() + 1, 0);
  for (std::size_t at = 0; at < keys_.size(); ++at) {
    places[at] = owners.of(keys_[at]);
    ++starts_[places[at] + 1];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());

  std::vector<std::size_t> next = starts_;
  std::vector<std::int64_t> sorted(keys_.size());
  for (std::size_t at = 0; at < keys_.size(); ++at) {
    places[at] = next[places[at]]++;
    sorted[places[at]] = keys_[at];
  }
  keys_ = std::move(sorted);
  for (KeyNumber& number : numbers_) number = number == kNoKey ? kNoKey : places[number];
}

std::vector<std::int64_t> Routes::sightings() const {
  std::vector<std::int64_t> counts(keys_.size());
  for (const KeyNumber number : numbers_) {
    if (number != kNoKey) ++counts[number];
  }
  return counts;
}

}  // namespace roundel::sparse::detail
