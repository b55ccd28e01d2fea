#include "sparse/row_sums.hpp"

#include "sparse/mover.hpp"
#include "sparse/tensors.hpp"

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
  keys_.assign(keys.begin(), keys.end());
}

void RowSums::add(std::span<const std::int64_t> keys, const float* rows, float factor) {
  if (keys.empty()) return;
  reserve(keys_.size() + keys.size());
  index_.reserve(keys_.size() + keys.size());
  while (index_.size() < keys_.size()) index_.emplace(keys_[index_.size()], index_.size());
  Mover move(width_);
  for (const std::int64_t key : keys) {
    const auto [entry, is_new] = index_.try_emplace(key, keys_.size());
    if (is_new) keys_.push_back(key);
    move(row(entry->second), rows, factor, !is_new);
    rows += width_;
  }
}

void RowSums::absorb(RowSums&& more, double carry) {
  if (carry == 0 || keys_.empty()) {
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
  std::size_t kept = 0;
  for (std::size_t index = 0; index < keys_.size(); ++index) {
    if (!stays(keys_[index])) continue;
    if (kept != index) std::copy_n(row(index), width_, row(kept));
    keys_[kept++] = keys_[index];
  }
  if (kept < keys_.size()) index_.clear();
  keys_.resize(kept);
}

void RowSums::clear() { *this = RowSums(engine_, width_); }

Rows RowSums::take() {
  reserve(1);
  Rows rows{tensor_of(keys_), std::move(values_)};
  rows.values.shape.front() = std::ssize(keys_);
  clear();
  return rows;
}

double RowSums::squared_norm() const {
  return kernels().dot(row(0), row(0), keys_.size() * width_);
}

}  // namespace roundel::sparse::detail
