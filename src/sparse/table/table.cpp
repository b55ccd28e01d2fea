#include "roundel/sparse/table.hpp"

#include "sparse/table/row_copier.hpp"
#include "sparse/table/table_state.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {
namespace {

using namespace detail;

void require_rows(const TableState& table) {
  if (table.is_external())
    refuse("table '{}' is external: its rows are the caller's", table.name());
}

std::vector<std::int64_t> checked_keys(const TableState& table, const Rows& rows) {
  require_rows(table);
  std::vector<std::int64_t> keys = integers_in(rows.keys, "the keys");
  floats_in(rows.values, keys.size() * table.width(), "the rows");
  for (const std::int64_t key : keys) {
    if (!table.is_dynamic() && (key < 0 || key >= *table.options().rows)) {
      refuse("table '{}' has {} rows, and no id {}", table.name(), *table.options().rows, key);
    }
  }
  return keys;
}

}  // namespace

const TableOptions& Table::options() const noexcept { return state_->options(); }

std::uint64_t Table::id() const noexcept { return state_->id(); }

std::int64_t Table::first_id() const noexcept { return state_->owners().first_id(); }

std::int64_t Table::id_stride() const noexcept { return state_->owners().stride(); }

std::int64_t Table::steps() const {
  const auto lock = state_->lock();
  return state_->steps;
}

std::int64_t Table::local_size() const {
  const auto lock = state_->lock();
  state_->sweep_expired_keys();
  return state_->size();
}

std::vector<std::string> Table::state_names() const {
  const auto lock = state_->lock();
  std::vector<std::string> names;
  for (const Part& part : std::span(state_->parts()).subspan(1)) names.push_back(part.name);
  return names;
}

void Table::initialize(const Tensor& shard) const {
  const auto lock = state_->lock();
  float* const rows = floats_in(shard, state_->size() * state_->width(), "the shard").data();
  for (std::int64_t slot = 0; slot < state_->size(); ++slot) {
    state_->write_initial_row(rows + slot * state_->width(), state_->key_at(slot));
  }
}

void Table::set_optimizer(const Optimizer& optimizer) const {
  const auto lock = state_->lock();
  state_->set_optimizer(optimizer);
}

Rows Table::local_rows() const {
  const auto lock = state_->lock();
  require_rows(*state_);
  const std::vector<std::int64_t> slots = state_->slots_by_key();
  const Rows rows{tensor_on_heap(DType::Int64, {state_->size()}),
                  tensor_on_heap(DType::Float32, {state_->size(), options().width})};
  RowCopier move(state_->width());
  for (std::size_t index = 0; index < slots.size(); ++index) {
    static_cast<std::int64_t*>(rows.keys.data)[index] = state_->key_at(slots[index]);
    move(static_cast<float*>(rows.values.data) + index * state_->width(),
         state_->row(0, slots[index]));
  }
  return rows;
}

std::int64_t Table::assign(const Rows& rows) const {
  const auto lock = state_->lock();
  std::int64_t count = 0;
  for (std::size_t index = 0; const std::int64_t key : checked_keys(*state_, rows)) {
    const float* const values = static_cast<float*>(rows.values.data) + index++ * state_->width();
    if (state_->owners().of(key) != state_->owners().rank()) continue;
    std::int64_t slot = state_->slot_of(key);
    if (slot < 0) slot = state_->insert({key, state_->steps, 0});
    std::copy_n(values, state_->width(), state_->row(0, slot));
    ++count;
  }
  return count;
}

void Table::add_gradient(const Rows& gradient, double scale) const {
  const auto lock = state_->lock();
  const std::vector<std::int64_t> keys = checked_keys(*state_, gradient);
  for (const std::int64_t key : keys) {
    if (const int owner = state_->owners().of(key); owner != state_->owners().rank()) {
      refuse(
          "the gradient of table '{}' has the key {}, which belongs to rank {}: a table's "
          "gradient must not be reduced",
          state_->name(), key, owner);
    }
  }
  state_->gradient.add(keys, static_cast<float*>(gradient.values.data), static_cast<float>(scale));
}

}  // namespace roundel::sparse
