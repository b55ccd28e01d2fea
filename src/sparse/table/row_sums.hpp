#pragma once

#include <functional>
#include <span>
#include <vector>

#include "roundel/engine.hpp"
#include "roundel/sparse/table.hpp"
#include "sparse/table/distinct_keys.hpp"

namespace roundel::sparse::detail {

/// A gradient with one row for each key. It lies in the arena, which keeps its pages between steps.
class RowSums {
 public:
  RowSums(Engine engine, std::size_t width) : engine_(std::move(engine)), width_(width) {}

  [[nodiscard]] std::span<const std::int64_t> keys() const { return keys_.all(); }
  [[nodiscard]] float* row(std::size_t index) const {
    return static_cast<float*>(values_.data) + index * width_;
  }

  void reserve(std::size_t rows);
  /// Takes distinct keys, while it is empty. The caller writes their rows.
  void begin_with(std::span<const std::int64_t> keys);
  void add(std::span<const std::int64_t> keys, const float* rows, float factor = 1);
  /// `*this = carry * *this + more`. A carry of zero also drops the keys.
  void absorb(RowSums&& more, double carry);
  void keep_if(const std::function<bool(std::int64_t key)>& stays);
  void clear();
  /// Returns the rows, and leaves this empty.
  Rows take();

  [[nodiscard]] double squared_norm() const;

 private:
  Engine engine_;
  std::size_t width_;
  DistinctKeys keys_;
  Tensor values_{.shape = {0}};
};

}  // namespace roundel::sparse::detail
