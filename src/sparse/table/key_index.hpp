#pragma once

#include <cstdint>
#include <span>

#include <boost/unordered/unordered_flat_map.hpp>

#include "sparse/table/mapping.hpp"

namespace roundel::sparse::detail {

struct Record {
  std::int64_t key = 0;
  /// The table's step count when the key was last looked up.
  std::int64_t last_seen = 0;
  std::int64_t sightings = 0;
};

/// Gives keys the slots from 0 up, without gaps.
class KeyIndex {
 public:
  static constexpr std::int64_t kAbsent = -1;

  [[nodiscard]] std::int64_t size() const { return std::ssize(slots_); }
  [[nodiscard]] std::span<Record> records() const { return {records_.as<Record>(), slots_.size()}; }
  [[nodiscard]] std::int64_t find(std::int64_t key) const {
    const auto entry = slots_.find(key);
    return entry == slots_.end() ? kAbsent : entry->second;
  }

  /// The key must be new. Returns its slot.
  std::int64_t insert(const Record& record);
  /// The last key moves into the slot.
  void erase(std::int64_t slot);

 private:
  boost::unordered_flat_map<std::int64_t, std::int64_t> slots_;
  Mapping records_;
};

}  // namespace roundel::sparse::detail
