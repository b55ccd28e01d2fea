#include "sparse/lookup/pooling.hpp"

#include <cmath>

#include "sparse/table/row_copier.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {

Bags::Bags(const Feature& feature, std::vector<std::int64_t>& table_ids)
    : pooling_(feature.pooling),
      width_(feature.table.options().width),
      first_id_(table_ids.size()),
      shape_(feature.ids.shape),
      is_weighted_(feature.weights) {
  const std::string& name = feature.table.options().name;
  const auto ids = integers_in(feature.ids, fmt::format("the ids for table '{}'", name));
  table_ids.insert(table_ids.end(), ids.begin(), ids.end());
  count_ = id_count_ = ids.size();
  if (pooling_ != Pooling::None) take_offsets(feature);
  shape_.push_back(static_cast<std::int64_t>(width_));
  if (!is_weighted_) return;
  if (pooling_ == Pooling::None) refuse("table '{}': weights need a pooling", name);
  const std::span<float> weights =
      floats_in(*feature.weights, id_count_, fmt::format("the weights for table '{}'", name));
  weights_.assign(weights.begin(), weights.end());
}

void Bags::take_offsets(const Feature& feature) {
  const std::string what = fmt::format("the offsets for table '{}'", feature.table.options().name);
  offsets_ = integers_in(feature.offsets, what);
  if (offsets_.empty() || offsets_.front() != 0 || !std::ranges::is_sorted(offsets_) ||
      std::cmp_not_equal(offsets_.back(), id_count_)) {
    refuse("{} must start at 0, never fall, and end with the {} ids", what, id_count_);
  }
  count_ = offsets_.size() - 1;
  shape_ = {static_cast<std::int64_t>(count_)};
}

void Bags::follow(const Routes& routes) {
  numbers_ = routes.numbers().subspan(first_id_, id_count_);
  if (pooling_ == Pooling::None) return;
  factors_.assign(count_, 1);
  for (std::size_t bag = 0; bag < count_ && pooling_ != Pooling::Sum; ++bag) {
    double sum = 0;
    for (std::int64_t id = offsets_[bag]; id < offsets_[bag + 1]; ++id) {
      const double own = numbers_[id] == kNoKey ? 0 : weight(id);
      sum += pooling_ == Pooling::Mean ? own : own * own;
    }
    const double divisor = pooling_ == Pooling::Mean ? sum : std::sqrt(sum);
    factors_[bag] = divisor == 0 ? 0 : static_cast<float>(1 / divisor);
  }
}

void Bags::for_each_id(auto visit) const {
  for (std::size_t bag = 0; bag < count_; ++bag) {
    if (pooling_ == Pooling::None) {
      if (numbers_[bag] != kNoKey) visit(bag, bag, 1.F);
      continue;
    }
    for (std::int64_t id = offsets_[bag]; id < offsets_[bag + 1]; ++id) {
      if (numbers_[id] != kNoKey) visit(bag, id, weight(id) * factors_[bag]);
    }
  }
}

void Bags::pool(const FetchedRows& rows, float* output, std::size_t floats_in_all_outputs) const {
  RowCopier move(width_, *rows.format, output,
                 pooling_ == Pooling::None ? floats_in_all_outputs : 0);
  std::size_t begun = 0;
  const auto zero_until = [&](std::size_t bag) {
    if (bag > begun) std::fill(output + begun * width_, output + bag * width_, 0.F);
  };
  for_each_id([&](std::size_t bag, std::size_t id, float factor) {
    zero_until(bag);
    move(output + bag * width_, rows.by_key[numbers_[id]], factor, bag < begun);
    begun = bag + 1;
  });
  zero_until(count_);
}

void Bags::scatter_gradient(const float* gradient, float scale, std::span<float* const> sums,
                            std::vector<std::uint8_t>& begun) const {
  RowCopier move(width_);
  for_each_id([&](std::size_t bag, std::size_t id, float factor) {
    const KeyNumber key = numbers_[id];
    move(sums[key], gradient + bag * width_, factor * scale, std::exchange(begun[key], 1) != 0);
  });
}

Tensor Bags::weight_gradient(const FetchedRows& rows, const float* gradient) const {
  Tensor result = tensor_on_heap(DType::Float32, {std::ssize(weights_)});
  const std::span<float> results = elements<float>(result);
  std::ranges::fill(results, 0.F);
  if (gradient == nullptr || !is_weighted_) return result;
  // The gradient's product with each row, and with each output.
  std::vector<double> with_row(id_count_);
  std::vector<double> with_output(count_);
  std::vector<float> row(width_);
  for_each_id([&](std::size_t bag, std::size_t id, float factor) {
    const RowCopy widening{row.data(), rows.by_key[numbers_[id]], 1, false};
    rows.format->move(&widening, 1, width_);
    with_row[id] = kernels().dot(gradient + bag * width_, row.data(), width_);
    with_output[bag] += factor * with_row[id];
  });
  for_each_id([&](std::size_t bag, std::size_t id, float factor) {
    // How the divisor changes with this weight.
    const double slope = pooling_ == Pooling::Sum ? 0 : pooling_ == Pooling::Mean ? 1 : factor;
    results[id] = static_cast<float>((with_row[id] - slope * with_output[bag]) * factors_[bag]);
  });
  return result;
}

}  // namespace roundel::sparse::detail
