#include "sparse/table/table_state.hpp"

#include <cmath>
#include <numeric>

#include "sparse/table/kernels.hpp"
#include "sparse/table/tensors.hpp"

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

Kernels::Updater updater_for(Optimizer::Kind kind) {
  switch (kind) {
    case Optimizer::Kind::Adagrad: return kernels().adagrad;
    case Optimizer::Kind::RowwiseAdagrad: return kernels().rowwise_adagrad;
    case Optimizer::Kind::Adam: return kernels().adam;
    default: return kernels().sgd;
  }
}

}  // namespace

TableState::TableState(TableOptions options, std::uint64_t id, const Engine& engine,
                       std::shared_ptr<std::recursive_mutex> lock)
    : gradient(engine, options.width),
      stream(hash_of(options.name, options.seed)),
      options_(std::move(options)),
      id_(id),
      signature_(hash_of(describe(options_))),
      owners_(options_, engine.rank(), engine.size()),
      lock_(std::move(lock)),
      parts_(parts_of(options_)),
      columns_(parts_.size()),
      zeros_(options_.width) {
  if (is_external()) return;
  reserve(size());
  for (std::int64_t slot = 0; slot < size(); ++slot) write_initial_row(row(0, slot), key_at(slot));
  reset_state();
}

void TableState::reserve(std::int64_t slots) {
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    columns_[part].reserve(slots * parts_[part].width * sizeof(float));
  }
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
  parts_ = parts_of(options_);
  columns_.resize(parts_.size());
  reserve(size());
  reset_state();
}

void TableState::reset_state_at(std::int64_t slot) const {
  for (std::size_t part = 1; part < parts_.size(); ++part) {
    std::fill_n(row(part, slot), parts_[part].width, parts_[part].initial);
  }
}

void TableState::reset_state() {
  for (std::int64_t slot = 0; slot < size() && parts_.size() > 1; ++slot) reset_state_at(slot);
}

void TableState::sight(std::int64_t key, std::int64_t sightings) {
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
  const std::int64_t slot = insert({key, steps, sightings});
  write_initial_row(row(0, slot), key);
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
    std::copy_n(row(part, last), parts_[part].width, row(part, slot));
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
  if (optimizer.kind == Optimizer::Kind::Adam) {
    const auto count = static_cast<double>(steps + 1);
    rate *=
        std::sqrt(1 - std::pow(optimizer.beta2, count)) / (1 - std::pow(optimizer.beta1, count));
  }
  std::vector<Update> updates;
  updates.reserve(gradient.keys().size());
  for (std::size_t index = 0; const std::int64_t key : gradient.keys()) {
    const float* const values = gradient.row(index++);
    const std::int64_t slot = slot_of(key);
    if (slot < 0) continue;
    const auto state = [&](std::size_t part) {
      return part < parts_.size() ? row(part, slot) : nullptr;
    };
    updates.push_back({row(0, slot), state(1), state(2), values});
  }
  const Rule rule{static_cast<float>(rate), static_cast<float>(scale),
                  static_cast<float>(optimizer.epsilon), static_cast<float>(1 - optimizer.beta1),
                  static_cast<float>(1 - optimizer.beta2)};
  updater_for(optimizer.kind)(updates.data(), updates.size(), width(), rule);
}

}  // namespace roundel::sparse::detail
