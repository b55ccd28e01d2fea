#include "sparse/checkpoint/merged_rows.hpp"

#include "sparse/checkpoint/manifest.hpp"
#include "sparse/table/table_options.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {

MergedRows::Cursor::Cursor(const Layer& layer, std::size_t order, std::int64_t width,
                           bool with_rows, std::int64_t piece)
    : layer_(layer),
      reader_(layer.file),
      order_(order),
      size_(layer.removes ? reader_.rows_of(layer.keys, DType::Int64, {})
                          : reader_.rows_of(kWeight, DType::Float32, {width})),
      width_(with_rows && !layer.removes ? width : 0),
      piece_(piece) {
  if (layer.keys != nullptr && reader_.rows_of(layer.keys, DType::Int64, {}) != size_) {
    refuse("{} is damaged: it lacks a key for each row", layer.file.string());
  }
}

bool MergedRows::Cursor::advance() {
  if (++at_ < std::ssize(keys_)) return true;
  first_ += std::ssize(keys_);
  keys_.resize(std::min(piece_, size_ - first_));
  if (layer_.keys != nullptr) {
    reader_.read(layer_.keys, first_, std::span(keys_));
  } else {
    for (std::int64_t at = first_; std::int64_t& key : keys_) {
      key = layer_.first_id + at++ * layer_.id_stride;
    }
  }
  rows_.resize(keys_.size() * width_);
  reader_.read(kWeight, first_ * width_, std::span(rows_));
  at_ = 0;
  return !keys_.empty();
}

MergedRows::MergedRows(const std::vector<Layer>& layers, std::int64_t width, bool with_rows) {
  for (const Layer& layer : layers) {
    const std::int64_t piece = rows_in_a_piece(width) / std::ssize(layers) + 1;
    advance(&cursors_.emplace_back(layer, cursors_.size(), width, with_rows, piece));
  }
}

MergedRows::Cursor* MergedRows::pop() {
  Cursor* const first = queue_.top();
  queue_.pop();
  return first;
}

void MergedRows::advance(Cursor* cursor) {
  if (cursor->advance()) queue_.push(cursor);
}

bool MergedRows::advance() {
  do {
    if (current_ != nullptr) advance(std::exchange(current_, nullptr));
    if (queue_.empty()) return false;
    current_ = pop();
    while (!queue_.empty() && queue_.top()->key() == key()) advance(pop());
  } while (current_->removes());
  return true;
}

}  // namespace roundel::sparse::detail
