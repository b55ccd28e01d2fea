#include "sparse/table/key_index.hpp"

namespace roundel::sparse::detail {

std::int64_t KeyIndex::insert(const Record& record) {
  const std::int64_t slot = size();
  records_.reserve((slot + 1) * sizeof(Record));
  slots_.emplace(record.key, slot);
  records()[slot] = record;
  return slot;
}

void KeyIndex::erase(std::int64_t slot) {
  const Record last = records().back();
  const std::int64_t key = std::exchange(records()[slot], last).key;
  slots_.at(last.key) = slot;
  slots_.erase(key);
}

}  // namespace roundel::sparse::detail
