#pragma once

#include <cstdint>

#include "roundel/sparse/table.hpp"
#include "sparse/table/hash.hpp"

namespace roundel::sparse::detail {

/// Which rank holds each key of a table, as one rank of a job sees it.
class Owners {
 public:
  /// The placement must not be automatic.
  Owners(const TableOptions& options, int rank, int size);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_replicated() const { return kind_ == Placement::Kind::Replicated; }
  /// Whether this rank's shard counts in sums over the table. For a replicated table, only rank 0's
  /// does.
  [[nodiscard]] bool counts() const { return !is_replicated() || rank_ == 0; }

  /// The rank that owns the key. For a replicated table, that is this rank.
  [[nodiscard]] int of(std::int64_t key) const {
    if (kind_ == Placement::Kind::Modulo) return static_cast<int>((key % size_ + size_) % size_);
    if (kind_ != Placement::Kind::Rows) return home_;
    const auto bits = static_cast<std::uint64_t>(key);
    return static_cast<int>((rows_ < 0 ? scramble(bits) : bits) % size_);
  }

  // For static tables.
  [[nodiscard]] std::int64_t first_id() const { return stride() > 1 ? rank_ : 0; }
  [[nodiscard]] std::int64_t stride() const {
    return kind_ == Placement::Kind::Rows || kind_ == Placement::Kind::Modulo ? size_ : 1;
  }
  [[nodiscard]] std::int64_t position_of(std::int64_t id) const { return id / stride(); }
  [[nodiscard]] std::int64_t id_at(std::int64_t position) const {
    return first_id() + position * stride();
  }
  [[nodiscard]] std::int64_t local_rows() const;

 private:
  Placement::Kind kind_;
  int rank_;
  int size_;
  int home_;
  /// Negative for a dynamic table.
  std::int64_t rows_;
};

}  // namespace roundel::sparse::detail
