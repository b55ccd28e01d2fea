#include <cmath>
#include <numeric>

#include "kernels/codec.hpp"
#include "sparse/lookup/context_state.hpp"
#include "sparse/table/row_copier.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {
namespace {

using namespace detail;

/// Rows travel in pieces of about this size, so that little memory is needed beside the result.
constexpr std::int64_t kPieceFloats = 1 << 18;

/// Returns the row's scale.
float quantize(std::span<const float> row, std::int8_t* to) {
  float largest = 0;
  for (const float value : row) largest = std::max(largest, std::abs(value));
  const float scale = largest / 127;
  for (const float value : row) {
    *to++ = static_cast<std::int8_t>(
        scale == 0 ? 0 : std::clamp(std::lrint(value / scale), -127L, 127L));
  }
  return scale;
}

class Gatherer {
 public:
  Gatherer(const Engine& engine, TableState& table, const Tensor& shard,
           const GatherOptions& options)
      : engine_(engine),
        table_(table),
        dtype_(options.dtype),
        keeps_(options.root.value_or(engine.rank()) == engine.rank()) {
    if (dtype_ != DType::Float32 && dtype_ != DType::Float16 && dtype_ != DType::Int8) {
      refuse("rows are gathered as float32, float16 or int8, not {}", to_string(dtype_));
    }
    if (const int root = options.root.value_or(0); root < 0 || root >= engine.size()) {
      refuse("rank {} is not among ranks 0 to {}", root, engine.size() - 1);
    }
    if (table.is_external()) {
      shard_ = floats_in(shard, table.size() * table.width(), "the shard").data();
    }
  }

  WholeTable run() {
    if (table_.is_dynamic()) gather_keys();
    const std::int64_t rows = table_.options().rows.value_or(std::ssize(keys_));
    const std::int64_t width = table_.options().width;
    whole_.values = tensor_on_heap(dtype_, {keeps_ ? rows : 0, width});
    if (dtype_ == DType::Int8) whole_.scales = tensor_on_heap(DType::Float32, {keeps_ ? rows : 0});
    const std::int64_t piece = kPieceFloats / width + 1;
    for (std::int64_t first = 0; first < rows; first += piece) {
      gather_rows(first, std::min(first + piece, rows));
    }
    if (is_out_of_range_) {
      refuse("table '{}' has values that {} cannot hold: keep float32", table_.name(),
             to_string(dtype_));
    }
    if (!keeps_ && table_.is_dynamic()) whole_.keys = tensor_of({});
    return whole_;
  }

 private:
  [[nodiscard]] Tensor from_all_ranks(Tensor own) const {
    if (table_.owners().is_replicated()) return own;
    const Work work = engine_.allgather(std::move(own), {CommandExchange::name_for("gather")});
    await(work);
    return work.wait();
  }

  void gather_keys() {
    table_.sweep_expired_keys();
    Tensor own = tensor_on_heap(DType::Int64, {table_.size()});
    for (std::int64_t slot = 0; std::int64_t& key : elements<std::int64_t>(own)) {
      key = table_.key_at(slot++);
    }
    whole_.keys = from_all_ranks(std::move(own));
    keys_ = elements<std::int64_t>(*whole_.keys);
    std::ranges::sort(keys_);
  }

  [[nodiscard]] std::int64_t key_at(std::int64_t index) const {
    return table_.is_dynamic() ? keys_[index] : index;
  }

  void gather_rows(std::int64_t first, std::int64_t end) {
    const Owners& owners = table_.owners();
    const std::size_t width = table_.width();
    std::vector<std::int64_t> slots;
    std::vector<std::size_t> next(owners.size() + 1);
    for (std::int64_t index = first; index < end; ++index) {
      const int owner = owners.of(key_at(index));
      ++next[owner + 1];
      if (owner == owners.rank()) slots.push_back(table_.slot_of(key_at(index)));
    }
    std::partial_sum(next.begin(), next.end(), next.begin());
    const Tensor received = from_all_ranks(own_rows(slots));
    for (std::int64_t index = first; index < end && keeps_; ++index) {
      store(index,
            elements<float>(received).subspan(next[owners.of(key_at(index))]++ * width, width));
    }
  }

  [[nodiscard]] Tensor own_rows(std::span<const std::int64_t> slots) const {
    if (!table_.is_external()) return table_.rows_at(slots);
    Tensor rows = tensor_on_heap(DType::Float32, {std::ssize(slots), table_.options().width});
    for (auto* to = static_cast<float*>(rows.data); const std::int64_t slot : slots) {
      to = std::copy_n(shard_ + slot * table_.width(), table_.width(), to);
    }
    return rows;
  }

  void store(std::int64_t index, std::span<const float> row) {
    auto* const to =
        static_cast<std::byte*>(whole_.values.data) + index * row.size() * size_of(dtype_);
    if (dtype_ != DType::Float32) {
      const float limit = dtype_ == DType::Float16 ? 65520 : HUGE_VALF;
      is_out_of_range_ |= !std::ranges::all_of(row, [&](float x) { return std::abs(x) < limit; });
    }
    if (dtype_ == DType::Int8) {
      elements<float>(*whole_.scales)[index] = quantize(row, reinterpret_cast<std::int8_t*>(to));
    } else {
      codec_.encode(std::as_bytes(row).data(), to, row.size());
    }
  }

  const Engine& engine_;
  TableState& table_;
  DType dtype_;
  roundel::detail::Codec codec_ = codec_for(dtype_);
  bool keeps_;
  bool is_out_of_range_ = false;
  const float* shard_ = nullptr;
  std::span<std::int64_t> keys_;
  WholeTable whole_;
};

}  // namespace

WholeTable Context::gather_as(const Table& table, const GatherOptions& options,
                              const Tensor& shard) const {
  const auto lock = state_->lock();
  const TablePtr& own = state_->own(table);
  std::optional<Gatherer> gatherer;
  const auto check = [&] {
    gatherer.emplace(state_->engine(), *own, shard, options);
    return std::string();
  };
  state_->commands.together(Command::Gather, check, {own});
  return gatherer.value().run();
}

Rows Context::gather(const Table& table, const Tensor& shard) const {
  WholeTable whole = gather_as(table, {}, shard);
  if (whole.keys) return {std::move(*whole.keys), std::move(whole.values)};
  const Tensor ids = tensor_on_heap(DType::Int64, {whole.values.shape.front()});
  std::iota(elements<std::int64_t>(ids).begin(), elements<std::int64_t>(ids).end(), 0);
  return {ids, std::move(whole.values)};
}

}  // namespace roundel::sparse
