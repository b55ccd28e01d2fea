#include "sparse/table/distinct_keys.hpp"

#include <algorithm>
#include <bit>

#include "sparse/table/hash.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {

std::vector<KeyNumber> DistinctKeys::enter(std::span<const std::int64_t> ids,
                                           std::optional<std::int64_t> padding) {
  const std::size_t known = keys_.size();
  const std::size_t most = known + ids.size();
  if (most >= kNoKey) refuse("a rank takes under 2^32 ids for a table at once");
  if (cells_.size() < 3 * most) {
    cells_.assign(std::bit_ceil(3 * most), kNoKey);
    indexed_ = 0;
  }
  std::vector<KeyNumber> numbers(ids.size(), kNoKey);
  keys_.resize(most);

  // Use the hash's high bits, since the low bits choose the key's owner in a dynamic table.
  const int shift = std::countl_zero(std::uint64_t{cells_.size()}) + 1;
  const std::size_t mask = cells_.size() - 1;
  KeyNumber count = indexed_;
  // Store the key after the last one as a sentinel. Empty cells point there, so the search always
  // ends with a match.
  const auto number_of = [&](std::int64_t key) {
    keys_[count] = key;
    std::size_t cell = scramble(key) >> shift;
    while (keys_[std::min(cells_[cell], count)] != key) cell = (cell + 1) & mask;
    const KeyNumber number = cells_[cell] = std::min(cells_[cell], count);
    count += number == count ? 1 : 0;
    return number;
  };
  while (count < known) number_of(keys_[count]);
  for (std::size_t at = 0; at < ids.size(); ++at) {
    if (ids[at] != padding) numbers[at] = number_of(ids[at]);
  }
  keys_.resize(indexed_ = count);
  return numbers;
}

}  // namespace roundel::sparse::detail
