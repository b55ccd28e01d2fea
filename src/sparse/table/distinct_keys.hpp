#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

namespace roundel::sparse::detail {

/// The index of a key in some list. Padding has none.
using KeyNumber = std::uint32_t;
constexpr KeyNumber kNoKey = std::numeric_limits<KeyNumber>::max();

/// Numbers keys in the order of their first occurrence.
///
/// Whether a batch's next id is new is unpredictable. A general hash map branches on that, and this
/// class does not.
class DistinctKeys {
 public:
  DistinctKeys() = default;
  /// The keys must be distinct.
  explicit DistinctKeys(std::span<const std::int64_t> keys) : keys_(keys.begin(), keys.end()) {}

  [[nodiscard]] std::span<const std::int64_t> all() const { return keys_; }
  [[nodiscard]] std::size_t size() const { return keys_.size(); }

  /// Returns each id's number.
  std::vector<KeyNumber> enter(std::span<const std::int64_t> ids,
                               std::optional<std::int64_t> padding = {});

 private:
  std::vector<std::int64_t> keys_;
  /// An open-addressed table of the first `indexed_` keys' numbers.
  std::vector<KeyNumber> cells_;
  KeyNumber indexed_ = 0;
};

}  // namespace roundel::sparse::detail
