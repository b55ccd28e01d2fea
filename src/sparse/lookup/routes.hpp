#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sparse/table/distinct_keys.hpp"
#include "sparse/table/table_state.hpp"

namespace roundel::sparse::detail {

/// The distinct keys that this rank asks one table for, in the order of their owners.
class Routes {
 public:
  /// Takes the ids of all the table's features. Throws for one that is out of range.
  Routes(const TableState& table, std::span<const std::int64_t> ids);

  [[nodiscard]] std::size_t size() const { return keys_.size(); }
  /// The number of each id's key.
  [[nodiscard]] std::span<const KeyNumber> numbers() const { return numbers_; }
  [[nodiscard]] std::size_t first_for(int owner) const { return starts_[owner]; }
  [[nodiscard]] std::span<const std::int64_t> keys_for(int owner) const {
    return std::span(keys_).subspan(starts_[owner], starts_[owner + 1] - starts_[owner]);
  }
  /// How often each key occurs.
  [[nodiscard]] std::vector<std::int64_t> sightings() const;

 private:
  void sort_by_owner(std::span<const std::int64_t> keys, const Owners& owners);

  std::vector<std::int64_t> keys_;
  std::vector<KeyNumber> numbers_;
  std::vector<std::size_t> starts_;
};

}  // namespace roundel::sparse::detail
