#pragma once

#include <span>
#include <vector>

#include "roundel/sparse/lookup.hpp"
#include "sparse/lookup/routes.hpp"
#include "sparse/table/kernels.hpp"

namespace roundel::sparse::detail {

/// A pointer to the row of each key of a table's routes.
struct FetchedRows {
  std::vector<const void*> by_key{};
  const RowKernels* format = nullptr;
};

/// How one feature's output is made of rows. Without pooling, each id is a bag.
class Bags {
 public:
  /// Checks and copies the feature, and appends its ids to those of its table.
  Bags(const Feature& feature, std::vector<std::int64_t>& table_ids);

  /// Call it once the table's ids have been routed. The routes must outlive this.
  void follow(const Routes& routes);

  [[nodiscard]] const std::vector<std::int64_t>& output_shape() const { return shape_; }
  [[nodiscard]] std::size_t output_size() const { return count_ * width_; }
  [[nodiscard]] bool is_weighted() const { return is_weighted_; }

  void pool(const FetchedRows& rows, float* output, std::size_t floats_in_all_outputs) const;
  /// Adds each id's share of the gradient to its key's sum. A sum not yet marked in `begun` is
  /// overwritten instead. `sums` has a pointer for each key of the routes.
  void scatter_gradient(const float* gradient, float scale, std::span<float* const> sums,
                        std::vector<std::uint8_t>& begun) const;
  [[nodiscard]] Tensor weight_gradient(const FetchedRows& rows, const float* gradient) const;

 private:
  void take_offsets(const Feature& feature);
  [[nodiscard]] float weight(std::size_t id) const { return is_weighted_ ? weights_[id] : 1; }
  /// Calls `visit(bag, id, factor)` for each id that is not padding, in order.
  void for_each_id(auto visit) const;

  Pooling pooling_;
  std::size_t width_;
  std::size_t first_id_;
  std::size_t id_count_ = 0;
  std::size_t count_ = 0;
  std::vector<std::int64_t> shape_;
  std::vector<std::int64_t> offsets_;
  bool is_weighted_;
  std::vector<float> weights_;
  /// For each bag of a feature with pooling: 1 / divisor, or 0 if the divisor is 0.
  std::vector<float> factors_;
  std::span<const KeyNumber> numbers_;
};

}  // namespace roundel::sparse::detail
