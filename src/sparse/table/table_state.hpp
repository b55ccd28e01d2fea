#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "kernels/codec.hpp"
#include "sparse/table/kernels.hpp"
#include "sparse/table/key_index.hpp"
#include "sparse/table/placement.hpp"
#include "sparse/table/row_sums.hpp"
#include "sparse/table/table_options.hpp"

namespace roundel::sparse::detail {

/// Rounds floats to the nearest value of `dtype`, if that has 16 bits.
roundel::detail::Codec codec_for(DType dtype);

/// One rank's shard. A key's *slot* is its row in each part. Callers hold the context's lock.
class TableState {
 public:
  TableState(TableOptions options, std::uint64_t id, const Engine& engine,
             std::shared_ptr<std::recursive_mutex> lock);

  [[nodiscard]] const TableOptions& options() const { return options_; }
  [[nodiscard]] const std::string& name() const { return options_.name; }
  [[nodiscard]] std::uint64_t id() const { return id_; }
  /// A hash of describe(options()).
  [[nodiscard]] std::uint64_t signature() const { return signature_; }
  [[nodiscard]] const Owners& owners() const { return owners_; }
  [[nodiscard]] std::size_t width() const { return parts_.front().width; }
  [[nodiscard]] bool is_dynamic() const { return !options_.rows; }
  [[nodiscard]] bool is_external() const { return options_.external; }
  [[nodiscard]] std::unique_lock<std::recursive_mutex> lock() const {
    return std::unique_lock(*lock_);
  }

  [[nodiscard]] const std::vector<RowArray>& parts() const { return parts_; }
  /// Whether the weights are stored in 16 bits.
  [[nodiscard]] bool is_narrow() const { return options_.dtype != DType::Float32; }
  [[nodiscard]] const RowKernels& row_kernels() const;
  /// A row as it is stored.
  [[nodiscard]] std::byte* stored(std::size_t part, std::int64_t slot) const {
    return columns_[part].as<std::byte>() + slot * row_bytes_[part];
  }
  void write(std::size_t part, std::int64_t slot, const float* values) const;
  /// A float32 copy of a part's rows, with zeros for KeyIndex::kAbsent.
  [[nodiscard]] Tensor rows_at(std::span<const std::int64_t> slots, std::size_t part = 0) const;
  /// A row of zeros in any dtype.
  [[nodiscard]] const float* zeros() const { return zeros_.data(); }
  /// Includes expired keys that have not been removed yet.
  [[nodiscard]] std::int64_t size() const {
    return is_dynamic() ? residents_.size() : owners_.local_rows();
  }
  [[nodiscard]] std::int64_t key_at(std::int64_t slot) const {
    return is_dynamic() ? residents_.records()[slot].key : owners_.id_at(slot);
  }
  /// The slot of a key that this rank owns, or KeyIndex::kAbsent.
  [[nodiscard]] std::int64_t slot_of(std::int64_t key) const {
    if (!is_dynamic()) return owners_.position_of(key);
    const std::int64_t slot = residents_.find(key);
    return slot >= 0 && has_expired(residents_.records()[slot]) ? KeyIndex::kAbsent : slot;
  }
  /// Removes expired keys first.
  std::vector<std::int64_t> slots_by_key();

  void write_initial_row(float* row, std::int64_t key) const;
  void set_optimizer(const Optimizer& optimizer);
  void reset_state();

  // For dynamic tables. A *candidate* is a key that has been seen, but has no row yet.
  [[nodiscard]] const KeyIndex& residents() const { return residents_; }
  [[nodiscard]] const KeyIndex& candidates() const { return candidates_; }
  void count_sightings(std::int64_t key, std::int64_t sightings);
  /// The key must have no slot. Its state is fresh, and the caller writes its row.
  std::int64_t insert(const Record& record);
  void insert_candidate(const Record& record) { candidates_.insert(record); }
  void erase_residents_if(const std::function<bool(const Record&)>& goes);
  void erase_candidates_if(const std::function<bool(const Record&)>& goes);
  void sweep_expired_keys();
  void clear_keys();

  /// Applies `gradient` as the next step. Call it before incrementing `steps`.
  void update(double rate, double scale);
  /// Sets `steps`. A dynamic table notes when each step ended.
  void set_steps(std::int64_t count);
  /// The lowest `last_seen` of a key that may have changed at `time` or later.
  [[nodiscard]] std::int64_t first_step_since(double time) const;

  RowSums gradient;
  std::int64_t steps = 0;
  /// The table's random seed. It is combined with a key to generate that key's initial row.
  std::uint64_t stream;
  /// See Table::count_load and Table::set_fill_checksum.
  std::uint64_t loads = 0;
  std::uint64_t fill_checksum = 0;

 private:
  [[nodiscard]] bool has_expired(const Record& record) const {
    const std::int64_t limit = options_.retention.expire_after;
    return limit > 0 && steps - record.last_seen > limit;
  }
  void choose_parts();
  void reserve(std::int64_t slots);
  void initialize_slot(std::int64_t slot, std::int64_t key);
  void reset_state_at(std::int64_t slot) const;
  void erase(std::int64_t slot);

  TableOptions options_;
  std::uint64_t id_;
  std::uint64_t signature_;
  Owners owners_;
  std::shared_ptr<std::recursive_mutex> lock_;
  std::vector<RowArray> parts_;
  std::vector<std::size_t> row_bytes_;
  std::vector<Mapping> columns_;
  roundel::detail::Codec codec_;
  std::vector<float> zeros_;
  std::vector<float> scratch_row_;
  /// When each recent step ended. The first entry also covers all earlier steps.
  std::vector<double> step_times_;
  KeyIndex residents_;
  KeyIndex candidates_;
};

using TablePtr = std::shared_ptr<TableState>;

}  // namespace roundel::sparse::detail
