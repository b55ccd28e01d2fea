#include "sparse/lookup/routes.hpp"

#include <numeric>

#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {

Routes::Routes(const TableState& table, std::span<const std::int64_t> ids) {
  if (ids.size() >= kNoKey) refuse("table '{}': a lookup takes under 2^32 ids", table.name());
  const TableOptions& options = table.options();
  DistinctKeys distinct;
  numbers_ = distinct.enter(ids, options.padding);
  for (const std::int64_t key : distinct.all()) {
    if (options.rows && (key < 0 || key >= *options.rows)) {
      refuse("table '{}' has {} rows, and no id {}", table.name(), *options.rows, key);
    }
  }
  sort_by_owner(distinct.all(), table.owners());
}

void Routes::sort_by_owner(std::span<const std::int64_t> keys, const Owners& owners) {
  // Each key's owner, and then its new number.
  std::vector<KeyNumber> places(keys.size());
  starts_.assign(owners.size() + 1, 0);
  for (std::size_t at = 0; at < keys.size(); ++at) {
    places[at] = owners.of(keys[at]);
    ++starts_[places[at] + 1];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());

  std::vector<std::size_t> next = starts_;
  keys_.resize(keys.size());
  for (std::size_t at = 0; at < keys.size(); ++at) {
    places[at] = next[places[at]]++;
    keys_[places[at]] = keys[at];
  }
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
