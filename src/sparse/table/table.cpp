#include "roundel/sparse/table.hpp"

#include "sparse/table/table_state.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {
namespace {

using namespace detail;

void require_rows(const TableState& table) {
  if (table.is_external())
    refuse("table '{}' is external: its rows are the caller's", table.name());
}

std::vector<std::int64_t> checked_keys(const TableState& table, const Tensor& given) {
  require_rows(table);
  std::vector<std::int64_t> keys = integers_in(given, "the keys");
  for (const std::int64_t key : keys) {
    if (!table.is_dynamic() && (key < 0 || key >= *table.options().rows)) {
      refuse("table '{}' has {} rows, and no id {}", table.name(), *table.options().rows, key);
    }
  }
  return keys;
}

std::vector<std::int64_t> checked_keys(const TableState& table, const Rows& rows,
                                       std::size_t part = 0) {
  std::vector<std::int64_t> keys = checked_keys(table, rows.keys);
  floats_in(rows.values, keys.size() * table.parts()[part].width, "the rows");
  return keys;
}

std::size_t part_named(const TableState& table, const std::string& name) {
  require_rows(table);
  const std::vector<RowArray>& parts = table.parts();
  const auto part = std::ranges::find(parts, name, &RowArray::name);
  if (part == parts.end()) refuse("table '{}' has no array '{}'", table.name(), name);
  return part - parts.begin();
}

Rows rows_with_keys(const TableState& table, std::vector<std::int64_t> slots,
                    std::size_t part = 0) {
  Tensor values = table.rows_at(slots, part);
  for (std::int64_t& slot : slots) slot = table.key_at(slot);
  return {tensor_of(slots), std::move(values)};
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
  for (const RowArray& part : std::span(state_->parts()).subspan(1)) names.push_back(part.name);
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

Rows Table::local_rows(const std::string& array) const {
  const auto lock = state_->lock();
  const std::size_t part = part_named(*state_, array);
  return rows_with_keys(*state_, state_->slots_by_key(), part);
}

Rows Table::local_rows_since(double time) const {
  const auto lock = state_->lock();
  if (!state_->is_dynamic()) {
    refuse("table '{}' is static, and does not note when its rows change", state_->name());
  }
  const std::int64_t first = state_->first_step_since(time);
  std::vector<std::int64_t> slots = state_->slots_by_key();
  const std::span<const Record> records = state_->residents().records();
  std::erase_if(slots, [&](std::int64_t slot) { return records[slot].last_seen < first; });
  return rows_with_keys(*state_, std::move(slots));
}

Tensor Table::read(const Tensor& keys, bool training) const {
  const auto lock = state_->lock();
  const Owners& owners = state_->owners();
  std::vector<std::int64_t> slots = checked_keys(*state_, keys);
  for (const std::int64_t key : slots) {
    if (owners.of(key) == owners.rank()) continue;
    refuse(
        "key {} of table '{}' is on rank {}, and this is rank {}: use a lookup that all ranks "
        "make, such as lookup_sparse",
        key, state_->name(), owners.of(key), owners.rank());
  }
  if (training && state_->is_dynamic()) {
    if (owners.is_replicated() && owners.size() > 1) {
      refuse("table '{}' is replicated, so only a lookup that all ranks make can train it",
             state_->name());
    }
    for (const std::int64_t key : slots) state_->count_sightings(key, 1);
  }
  for (std::int64_t& key : slots) key = state_->slot_of(key);
  return state_->rows_at(slots);
}

Tensor Table::local_array(const std::string& name) const {
  const auto lock = state_->lock();
  require_rows(*state_);
  if (state_->is_dynamic())
    refuse("table '{}' has no array '{}' of a fixed size", state_->name(), name);
  if (name == "steps") return {&state_->steps, DType::Int64, {}, {}, state_};
  const std::size_t index = part_named(*state_, name);
  const RowArray& part = state_->parts()[index];
  const std::vector shape{state_->size(), static_cast<std::int64_t>(part.width)};
  if (state_->size() == 0) return tensor_on_heap(part.dtype, shape);
  return {state_->stored(index, 0), part.dtype, shape, {}, state_};
}

std::int64_t Table::assign(const Rows& rows, const std::string& array) const {
  const auto lock = state_->lock();
  const std::size_t part = part_named(*state_, array);
  const std::size_t width = state_->parts()[part].width;
  std::int64_t count = 0;
  for (std::size_t index = 0; const std::int64_t key : checked_keys(*state_, rows, part)) {
    const float* const values = static_cast<float*>(rows.values.data) + index++ * width;
    if (state_->owners().of(key) != state_->owners().rank()) continue;
    std::int64_t slot = state_->slot_of(key);
    if (slot < 0 && part > 0) continue;
    if (slot < 0) slot = state_->insert({key, state_->steps, 0});
    if (state_->is_dynamic()) state_->residents().records()[slot].last_seen = state_->steps;
    state_->write(part, slot, values);
    ++count;
  }
  return count;
}

void Table::replace(const Rows& rows) const {
  const auto lock = state_->lock();
  std::vector<std::int64_t> keys = checked_keys(*state_, rows);
  std::ranges::sort(keys);
  state_->erase_residents_if(
      [&](const Record& record) { return !std::ranges::binary_search(keys, record.key); });
  assign(rows);
}

void Table::count_load() const {
  const auto lock = state_->lock();
  ++state_->loads;
}

void Table::set_fill_checksum(std::uint64_t checksum) const {
  const auto lock = state_->lock();
  state_->fill_checksum = checksum;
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
