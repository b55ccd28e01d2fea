#pragma once

#include <deque>
#include <queue>

#include "sparse/checkpoint/safetensors.hpp"

namespace roundel::sparse::detail {

/// A file's rows, whose keys ascend.
struct Layer {
  Path file;
  /// The array of the keys. Without one, row p has the id `first_id + p * id_stride`.
  const char* keys = nullptr;
  std::int64_t first_id = 0;
  std::int64_t id_stride = 1;
  /// Whether it has no rows, and its keys are removed from the earlier layers.
  bool removes = false;
};

/// Reads several layers as one table, in key order and in bounded memory. If layers have the same
/// key, the last one wins.
class MergedRows {
 public:
  MergedRows(const std::vector<Layer>& layers, std::int64_t width, bool with_rows = true);

  /// Moves to the next row; the first call moves to the first row. Returns false at the end.
  bool advance();
  [[nodiscard]] const std::int64_t& key() const { return current_->key(); }
  [[nodiscard]] std::span<const std::byte> row() const { return current_->row(); }

 private:
  class Cursor {
   public:
    Cursor(const Layer& layer, std::size_t order, std::int64_t width, bool with_rows,
           std::int64_t piece);

    bool advance();
    [[nodiscard]] const std::int64_t& key() const { return keys_[at_]; }
    [[nodiscard]] std::span<const std::byte> row() const {
      return std::as_bytes(std::span(rows_).subspan(at_ * width_, width_));
    }
    [[nodiscard]] bool removes() const { return layer_.removes; }
    [[nodiscard]] bool comes_after(const Cursor& other) const {
      return key() != other.key() ? key() > other.key() : order_ < other.order_;
    }

   private:
    Layer layer_;
    ArrayReader reader_;
    std::size_t order_;
    std::int64_t size_;
    std::int64_t width_;
    std::int64_t piece_;
    std::int64_t first_ = 0;
    std::int64_t at_ = 0;
    std::vector<std::int64_t> keys_;
    std::vector<float> rows_;
  };
  struct ComesAfter {
    bool operator()(Cursor* left, Cursor* right) const { return left->comes_after(*right); }
  };

  Cursor* pop();
  void advance(Cursor* cursor);

  std::deque<Cursor> cursors_;
  std::priority_queue<Cursor*, std::vector<Cursor*>, ComesAfter> queue_;
  Cursor* current_ = nullptr;
};

}  // namespace roundel::sparse::detail
