#include "sparse/table/row_sums.hpp"

#include "sparse/table/row_copier.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {

void RowSums::reserve(std::size_t rows) {
  const auto capacity = static_cast<std::size_t>(values_.shape.front());
  if (rows <= capacity) return;
  const auto count = static_cast<std::int64_t>(std::max(rows, capacity + capacity / 2));
  Tensor larger = engine_.empty({count, static_cast<std::int64_t>(width_)}, DType::Float32);
  std::copy_n(row(0), keys_.size() * width_, static_cast<float*>(larger.data));
  values_ = std::move(larger);
}

void RowSums::begin_with(std::span<const std::int64_t> keys) {
  reserve(keys.size());
  keys_ = DistinctKeys(keys);
}

void RowSums::add(std::span<const std::int64_t> keys, const float* rows, float factor) {
  if (keys.empty()) return;
  reserve(keys_.size() + keys.size());
  RowCopier move(width_);
  std::size_t begun = keys_.size();
  for (const KeyNumber number : keys_.enter(keys)) {
    move(row(number), rows, factor, number < begun);
    begun = std::max<std::size_t>(begun, number + 1);
    rows += width_;
  }
}

void RowSums::absorb(RowSums&& more, double carry) {
  if (carry == 0 || keys().empty()) {
    *this = std::move(more);
    return;
  }
  if (carry != 1) {
    for (float& value : std::span(row(0), keys_.size() * width_))
      value *= static_cast<float>(carry);
  }
  add(more.keys(), more.row(0));
}

void RowSums::keep_if(const std::function<bool(std::int64_t)>& stays) {
  std::vector<std::int64_t> kept;
  kept.reserve(keys_.size());
  for (std::size_t index = 0; index < keys_.size(); ++index) {
    if (!stays(keys()[index])) continue;
    if (kept.size() != index) std::copy_n(row(index), width_, row(kept.size()));
    kept.push_back(keys()[index]);
  }
  if (kept.size() < keys_.size()) keys_ = DistinctKeys(kept);
}

void RowSums::clear() { *this = RowSums(engine_, width_); }

Rows RowSums::take() {
  reserve(1);
  Rows rows{tensor_of(keys()), std::move(values_)};
  rows.values.shape.front() = std::ssize(keys_);
  clear();
  return rows;
}

double RowSums::squared_norm() const {
  return kernels().dot(row(0), row(0), keys_.size() * width_);
}

}  // namespace roundel::sparse::detail
