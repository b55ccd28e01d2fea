#include <numeric>

#include "sparse/lookup/context_state.hpp"
#include "sparse/table/row_copier.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {
namespace {

using namespace detail;

/// A copy, since an interrupted operation goes on reading it.
Rows copy_of(const TableState& table, const Tensor& shard) {
  const std::span<float> values = floats_in(shard, table.size() * table.width(), "the shard");
  Rows rows{tensor_on_heap(DType::Int64, {table.size()}),
            tensor_on_heap(DType::Float32, {table.size(), table.options().width})};
  std::ranges::copy(values, elements<float>(rows.values).begin());
  for (std::int64_t slot = 0; std::int64_t& key : elements<std::int64_t>(rows.keys)) {
    key = table.key_at(slot++);
  }
  return rows;
}

Rows sorted(const Tensor& keys, const Tensor& values, std::size_t width) {
  const std::span<std::int64_t> given = elements<std::int64_t>(keys);
  std::vector<std::size_t> order(given.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t index) { return given[index]; });
  const Rows rows{tensor_on_heap(keys.dtype, keys.shape),
                  tensor_on_heap(values.dtype, values.shape)};
  RowCopier move(width);
  for (std::size_t to = 0; const std::size_t from : order) {
    static_cast<std::int64_t*>(rows.keys.data)[to] = given[from];
    move(static_cast<float*>(rows.values.data) + to++ * width,
         static_cast<float*>(values.data) + from * width);
  }
  return rows;
}

}  // namespace

Rows Context::gather(const Table& table, const Tensor& shard) const {
  const auto lock = state_->lock();
  const TablePtr& own = state_->own(table);
  Rows rows;
  const auto read = [&] {
    rows = own->is_external() ? copy_of(*own, shard) : table.local_rows();
    return std::string();
  };
  state_->commands.together(Command::Gather, read, {own});
  if (own->owners().is_replicated()) return rows;
  const Work work = state_->engine().grouped_allgather(
      {std::move(rows.keys), std::move(rows.values)}, {}, {CommandExchange::name_for("gather")});
  await(work);
  return sorted(work.wait_all()[0], work.wait_all()[1], own->width());
}

}  // namespace roundel::sparse
