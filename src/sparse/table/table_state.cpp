#include "sparse/table/table_state.hpp"

#include <chrono>
#include <cmath>
#include <numeric>

#include "sparse/table/row_copier.hpp"
#include "sparse/table/tensors.hpp"
#include "util/time.hpp"

namespace roundel::sparse::detail {
namespace {

void redraw_outliers(std::span<float> row, std::uint64_t seed) {
  const auto is_outlier = [](float value) { return std::abs(value) > 2; };
  std::vector<float> others(row.size());
  while (std::any_of(row.begin(), row.end(), is_outlier)) {
    kernels().normal(others.data(), others.size(), seed = scramble(seed + 1));
    for (std::size_t at = 0; at < row.size(); ++at) {
      if (is_outlier(row[at])) row[at] = others[at];
    }
  }
}

Updater updater_for(Optimizer::Kind kind, const RowKernels& format) {
  switch (kind) {
    case Optimizer::Kind::Adagrad: return format.adagrad;
    case Optimizer::Kind::RowwiseAdagrad: return format.rowwise_adagrad;
    case Optimizer::Kind::Adam: return format.adam;
    case Optimizer::Kind::Ftrl: return format.ftrl;
    case Optimizer::Kind::Momentum: return format.momentum;
    case Optimizer::Kind::Nesterov: return format.nesterov;
    case Optimizer::Kind::Adamax: return format.adamax;
    case Optimizer::Kind::Adadelta: return format.adadelta;
    default: return format.sgd;
  }
}

UpdateParams rule_for(const Optimizer& optimizer, std::int64_t steps, double rate, double scale) {
  const auto single = [](double value) { return static_cast<float>(value); };
  UpdateParams rule{single(rate),
                    single(scale),
                    single(optimizer.epsilon),
                    single(1 - optimizer.beta1),
                    single(1 - optimizer.beta2),
                    single(1 - rate * optimizer.weight_decay),
                    single(optimizer.l1),
                    single(optimizer.l2),
                    single(optimizer.l2_shrinkage)};
  if (optimizer.kind == Optimizer::Kind::Ftrl) rule.l2 += single(optimizer.beta / (2 * rate));
  const auto bias = [&](double beta) { return 1 - std::pow(beta, static_cast<double>(steps + 1)); };
  if (optimizer.kind == Optimizer::Kind::Adam)
    rule.rate = single(rate * (std::sqrt(bias(optimizer.beta2)) / bias(optimizer.beta1)));
  if (optimizer.kind == Optimizer::Kind::Adamax) rule.rate = single(rate / bias(optimizer.beta1));
  return rule;
}

}  // namespace

roundel::detail::Codec codec_for(DType dtype) {
  if (dtype == DType::BFloat16) return {DType::Float32, Compression::BFloat16};
  return {DType::Float32, dtype == DType::Float16 ? Compression::Float16 : Compression::None};
}

TableState::TableState(TableOptions options, std::uint64_t id, const Engine& engine,
                       std::shared_ptr<std::recursive_mutex> lock)
    : gradient(engine, options.width),
      stream(hash_of(options.name, options.seed)),
      options_(std::move(options)),
      id_(id),
      signature_(hash_of(describe(options_))),
      owners_(options_, engine.rank(), engine.size()),
      lock_(std::move(lock)),
      codec_(codec_for(options_.dtype)),
      zeros_(options_.width),
      scratch_row_(options_.width) {
  choose_parts();
  if (is_external()) return;
  reserve(size());
  for (std::int64_t slot = 0; slot < size(); ++slot) initialize_slot(slot, key_at(slot));
  reset_state();
}

const RowKernels& TableState::row_kernels() const {
  if (!is_narrow()) return kernels().float32;
  return options_.dtype == DType::Float16 ? kernels().float16 : kernels().bfloat16;
}

void TableState::choose_parts() {
  parts_ = parts_of(options_);
  columns_.resize(parts_.size());
  row_bytes_.clear();
  for (const RowArray& part : parts_) row_bytes_.push_back(part.row_bytes());
}

void TableState::reserve(std::int64_t slots) {
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    columns_[part].reserve(slots * row_bytes_[part]);
  }
}

void TableState::write(std::size_t part, std::int64_t slot, const float* values) const {
  const auto* const bytes = reinterpret_cast<const std::byte*>(values);
  if (part == 0 && is_narrow()) return codec_.encode(bytes, stored(0, slot), width());
  std::copy_n(bytes, row_bytes_[part], stored(part, slot));
}

Tensor TableState::rows_at(std::span<const std::int64_t> slots, std::size_t part) const {
  const std::size_t width = parts_[part].width;
  Tensor rows =
      tensor_on_heap(DType::Float32, {std::ssize(slots), static_cast<std::int64_t>(width)});
  RowCopier move(width, (part == 0 ? row_kernels() : kernels().float32).move);
  for (auto* to = static_cast<float*>(rows.data); const std::int64_t slot : slots) {
    move(std::exchange(to, to + width),
         slot < 0 ? static_cast<const void*>(zeros()) : stored(part, slot));
  }
  return rows;
}

void TableState::initialize_slot(std::int64_t slot, std::int64_t key) {
  if (!is_narrow()) return write_initial_row(reinterpret_cast<float*>(stored(0, slot)), key);
  write_initial_row(scratch_row_.data(), key);
  write(0, slot, scratch_row_.data());
}

void TableState::write_initial_row(float* row, std::int64_t key) const {
  const Initializer& initializer = options_.initializer;
  const auto center = static_cast<float>(initializer.center);
  const auto spread = static_cast<float>(initializer.spread);
  const std::span values(row, width());
  if (spread == 0) return std::fill(values.begin(), values.end(), center);
  const std::uint64_t seed = scramble(stream + scramble(static_cast<std::uint64_t>(key)));
  const bool is_uniform = initializer.kind == Initializer::Kind::Uniform;
  (is_uniform ? kernels().uniform : kernels().normal)(row, width(), seed);
  if (initializer.kind == Initializer::Kind::TruncatedNormal) redraw_outliers(values, seed);
  for (float& value : values) value = center + spread * value;
}

void TableState::set_optimizer(const Optimizer& optimizer) {
  if (optimizer == options_.optimizer) return;
  if (options_.optimizer.kind != Optimizer::Kind::None) {
    refuse("table {} has another optimizer already", describe(options_));
  }
  TableOptions changed = options_;
  changed.optimizer = optimizer;
  check(changed, owners_.size());
  options_.optimizer = optimizer;
  signature_ = hash_of(describe(options_));
  choose_parts();
  reserve(size());
  reset_state();
}

void TableState::reset_state_at(std::int64_t slot) const {
  for (std::size_t part = 1; part < parts_.size(); ++part) {
    std::fill_n(reinterpret_cast<float*>(stored(part, slot)), parts_[part].width,
                parts_[part].initial);
  }
}

void TableState::reset_state() {
  for (std::int64_t slot = 0; slot < size() && parts_.size() > 1; ++slot) reset_state_at(slot);
}

void TableState::count_sightings(std::int64_t key, std::int64_t sightings) {
  if (const std::int64_t slot = residents_.find(key); slot >= 0) {
    Record& record = residents_.records()[slot];
    if (!has_expired(record)) {
      record = {key, steps, record.sightings + sightings};
      return;
    }
    erase(slot);
  }
  if (const std::int64_t slot = candidates_.find(key); slot >= 0) {
    const Record& record = candidates_.records()[slot];
    if (!has_expired(record)) sightings += record.sightings;
    candidates_.erase(slot);
  }
  if (sightings < options_.retention.admit_after) return insert_candidate({key, steps, sightings});
  initialize_slot(insert({key, steps, sightings}), key);
}

std::int64_t TableState::insert(const Record& record) {
  if (const std::int64_t expired = residents_.find(record.key); expired >= 0) erase(expired);
  if (const std::int64_t slot = candidates_.find(record.key); slot >= 0) candidates_.erase(slot);
  reserve(size() + 1);
  const std::int64_t slot = residents_.insert(record);
  reset_state_at(slot);
  return slot;
}

void TableState::erase(std::int64_t slot) {
  const std::int64_t last = size() - 1;
  for (std::size_t part = 0; part < parts_.size() && slot != last; ++part) {
    std::copy_n(stored(part, last), row_bytes_[part], stored(part, slot));
  }
  residents_.erase(slot);
}

void TableState::erase_residents_if(const std::function<bool(const Record&)>& goes) {
  for (std::int64_t slot = residents_.size() - 1; slot >= 0; --slot) {
    if (goes(residents_.records()[slot])) erase(slot);
  }
}

void TableState::erase_candidates_if(const std::function<bool(const Record&)>& goes) {
  for (std::int64_t slot = candidates_.size() - 1; slot >= 0; --slot) {
    if (goes(candidates_.records()[slot])) candidates_.erase(slot);
  }
}

void TableState::sweep_expired_keys() {
  if (options_.retention.expire_after == 0) return;
  const auto goes = [&](const Record& record) { return has_expired(record); };
  erase_residents_if(goes);
  erase_candidates_if(goes);
}

void TableState::clear_keys() {
  residents_ = {};
  candidates_ = {};
  step_times_.clear();
  columns_ = std::vector<Mapping>(parts_.size());
}

std::vector<std::int64_t> TableState::slots_by_key() {
  sweep_expired_keys();
  std::vector<std::pair<std::int64_t, std::int64_t>> pairs(size());
  for (std::int64_t slot = 0; slot < size(); ++slot) pairs[slot] = {key_at(slot), slot};
  std::sort(pairs.begin(), pairs.end());
  std::vector<std::int64_t> slots(pairs.size());
  std::transform(pairs.begin(), pairs.end(), slots.begin(), [](auto pair) { return pair.second; });
  return slots;
}

void TableState::update(double rate, double scale) {
  const Optimizer& optimizer = options_.optimizer;
  if (optimizer.kind == Optimizer::Kind::Ftrl && rate == 0) return;  // It divides by the rate.
  // The random bits do not depend on the rank, so rounding is the same under every placement.
  const std::uint64_t step_seed = scramble(stream + scramble(steps));
  std::vector<Update> updates;
  updates.reserve(gradient.keys().size());
  for (std::size_t index = 0; const std::int64_t key : gradient.keys()) {
    const float* const values = gradient.row(index++);
    const std::int64_t slot = slot_of(key);
    if (slot < 0) continue;
    const auto floats = [&](std::size_t part) {
      return part < parts_.size() ? reinterpret_cast<float*>(stored(part, slot)) : nullptr;
    };
    const auto seed = static_cast<std::uint32_t>(is_narrow() ? scramble(step_seed + key) : 0);
    updates.push_back({stored(0, slot), floats(1), floats(2), values, seed});
  }
  updater_for(optimizer.kind, row_kernels())(updates.data(), updates.size(), width(),
                                             rule_for(optimizer, steps, rate, scale));
}

void TableState::set_steps(std::int64_t count) {
  steps = count;
  if (!is_dynamic()) return;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  step_times_.push_back(roundel::detail::to_seconds(now));
}

std::int64_t TableState::first_step_since(double time) const {
  const auto first = std::ranges::lower_bound(step_times_, time);
  return first == step_times_.begin() ? 0 : steps - (step_times_.end() - first);
}

}  // namespace roundel::sparse::detail
