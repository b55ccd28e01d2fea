#include <cstring>

#include <fmt/ranges.h>

#include "roundel/sparse/checkpoint.hpp"
#include "sparse/checkpoint/manifest.hpp"
#include "sparse/lookup/context_state.hpp"
#include "sparse/table/tensors.hpp"
#include "util/paths.hpp"

namespace roundel::sparse {
namespace detail {

struct CheckpointState {
  ContextPtr context;
  Path folder;
  Manifest manifest;

  [[nodiscard]] Path data() const { return folder / manifest.data; }
};

namespace {

/// Loads one table.
class Loader {
 public:
  /// Throws if the checkpoint does not match the table. It does not modify the table.
  Loader(const CheckpointState& checkpoint, const SavedTable& saved, bool needs_state)
      : data_(checkpoint.data()),
        record_(checkpoint.manifest.table(saved.name)),
        saved_(saved),
        table_(*Access::state(saved.table)) {
    const std::string shape = describe_shape(table_.options().rows, table_.options().width);
    if (const std::string stored = describe_shape(record_.rows, record_.width); stored != shape) {
      refuse("table '{}' is {}, but {} in the checkpoint", saved.name, shape, stored);
    }
    choose_parts(needs_state);
    std::int64_t rows = 0;
    for (const ShardRecord& shard : record_.shards) {
      const ShardReader reader(data_, record_, shard);
      for (const RowArray& part : parts_) {
        rows += reader.rows_of(part.name, DType::Float32, {static_cast<std::int64_t>(part.width)});
      }
    }
    if (record_.rows && rows != *record_.rows * std::ssize(parts_)) {
      refuse("the checkpoint lacks rows of table '{}'", saved.name);
    }
  }

  void run() {
    table_.gradient.clear();
    if (table_.is_dynamic()) table_.clear_keys();
    if (!has_state_) table_.reset_state();
    // A dynamic table always keeps the step count, since its records refer to step numbers. If
    // Adam's state was not saved, that only makes its first steps larger.
    table_.set_steps(has_state_ || table_.is_dynamic() ? record_.steps : 0);
    table_.loads = table_.fill_checksum = 0;
    table_.stream = record_.stream;
    for (const ShardRecord& shard : record_.shards) {
      const ShardReader reader(data_, record_, shard);
      const std::int64_t piece = rows_in_a_piece(table_.width());
      for (std::int64_t first = 0; first < reader.size(); first += piece) {
        load_piece(reader, first, std::min(piece, reader.size() - first));
      }
      if (table_.is_dynamic()) load_candidates(reader);
    }
  }

 private:
  void choose_parts(bool needs_state) {
    parts_ = table_.parts();
    if (table_.is_external() != saved_.arrays.contains(kWeight)) {
      refuse("table '{}' must come with its 'weight' exactly if it is external", saved_.name);
    }
    for (const auto& [name, array] : saved_.arrays) {
      if (name != kWeight) parts_.push_back({name, table_.width()});
    }
    for (const RowArray& part : std::span(parts_).subspan(1)) {
      if (std::ranges::count(record_.state, part.name) > 0) continue;
      if (needs_state) {
        refuse(
            "the optimizer of table '{}' needs '{}', but the checkpoint has the state {}. Load "
            "without the optimizer to start it afresh",
            saved_.name, part.name, record_.state);
      }
      has_state_ = false;
    }
    if (!has_state_) parts_.resize(1);
  }

  [[nodiscard]] bool owns(std::int64_t key) const {
    return table_.owners().of(key) == table_.owners().rank();
  }

  void load_piece(const ShardReader& reader, std::int64_t first, std::int64_t count) {
    const std::vector<std::int64_t> keys = reader.keys(first, count);
    std::vector<std::int64_t> own;
    for (std::int64_t index = 0; index < count; ++index) {
      if (owns(keys[index])) own.push_back(index);
    }
    if (own.empty()) return;
    std::vector<std::int64_t> slots;
    if (table_.is_dynamic()) {
      std::vector<std::int64_t> last_seen(count);
      std::vector<std::int64_t> sightings(count);
      reader.read(kLastSeen, first, std::span(last_seen));
      reader.read(kSightings, first, std::span(sightings));
      for (const auto at : own)
        slots.push_back(table_.insert({keys[at], last_seen[at], sightings[at]}));
    } else {
      for (const auto at : own) slots.push_back(table_.slot_of(keys[at]));
    }

    for (std::size_t part = 0; part < parts_.size(); ++part) {
      const auto width = static_cast<std::int64_t>(parts_[part].width);
      Tensor rows = tensor_on_heap(DType::Float32, {count, width});
      auto* const values = static_cast<float*>(rows.data);
      reader.read(parts_[part].name, first * width, elements<float>(rows));
      for (std::size_t index = 0; index < own.size(); ++index) {
        const float* const row = values + own[index] * width;
        if (table_.is_external()) {
          std::memmove(values + index * width, row, width * sizeof(float));
        } else {
          table_.write(part, slots[index], row);
        }
      }
      rows.shape.front() = std::ssize(own);
      if (table_.is_external()) saved_.arrays.at(parts_[part].name).write({tensor_of(slots), rows});
    }
  }

  void load_candidates(const ShardReader& reader) {
    const std::int64_t count = reader.rows_of(kCandidates, DType::Int64, {3});
    std::vector<Record> piece;
    for (std::int64_t first = 0; first < count; first += std::ssize(piece)) {
      piece.resize(std::min<std::size_t>(kPieceBytes / sizeof(Record), count - first));
      reader.read(kCandidates, first, std::span(piece));
      for (const Record& record : piece) {
        if (owns(record.key)) table_.insert_candidate(record);
      }
    }
  }

  Path data_;
  const TableRecord& record_;
  const SavedTable& saved_;
  TableState& table_;
  std::vector<RowArray> parts_;
  bool has_state_ = true;
};

}  // namespace
}  // namespace detail

using namespace detail;

Checkpoint::Checkpoint(const Context& context, const Path& given) {
  const Path folder = roundel::detail::local_path(given);
  const ContextPtr& own = Access::state(context);
  const auto lock = own->lock();
  const Engine& engine = own->engine();
  const auto read = [&] { return engine.rank() == 0 ? Manifest::read(folder) : ""; };
  const std::string text = own->commands.together(Command::Load, read).front();
  state_ = std::make_shared<CheckpointState>(
      CheckpointState{own, folder, Manifest::parse(text, folder / Manifest::kFile)});
  const Manifest& manifest = state_->manifest;
  own->commands.together(Command::Load, [&] {
    // Every rank reads this file, so every rank verifies it.
    manifest.verify(folder, manifest.dense);
    int turn = 0;
    for (const TableRecord& table : manifest.tables) {
      for (const ShardRecord& shard : table.shards) {
        if (turn++ % engine.size() == engine.rank()) manifest.verify(folder, shard.file);
      }
    }
    return "";
  });
}

DenseState Checkpoint::dense() const {
  const ArrayReader reader(state_->data() / state_->manifest.dense.name);
  DenseState dense{.text = reader.text()};
  for (const Array& array : reader.arrays()) {
    const Tensor& tensor = dense.tensors[array.name] = tensor_on_heap(array.dtype, array.shape);
    reader.read(array.name, 0, elements<std::byte>(tensor));
  }
  return dense;
}

std::vector<std::string> Checkpoint::table_names() const {
  std::vector<std::string> names;
  std::ranges::transform(state_->manifest.tables, std::back_inserter(names), &TableRecord::name);
  return names;
}

std::vector<std::string> Checkpoint::match(const std::vector<std::string>& names) const {
  const Manifest& manifest = state_->manifest;
  const auto is_saved = [&](const std::string& name) {
    return std::ranges::count(manifest.tables, name, &TableRecord::name) > 0;
  };
  std::vector<std::string> saved;
  std::ranges::copy_if(names, std::back_inserter(saved), is_saved);
  if (saved.size() == manifest.tables.size() && !saved.empty()) return saved;
  for (const std::string& name : names) std::ignore = manifest.table(name);
  return saved;
}

std::vector<std::string> Checkpoint::state_names(const std::string& table) const {
  return state_->manifest.table(table).state;
}

void Checkpoint::load(const std::vector<SavedTable>& tables, bool needs_state) const {
  ContextState& context = *state_->context;
  const auto lock = context.lock();
  std::vector<TablePtr> states;
  states.reserve(tables.size());
  for (const SavedTable& saved : tables) states.push_back(context.own(saved.table));
  std::vector<Loader> loaders;
  const auto check = [&] {
    for (const SavedTable& saved : tables) loaders.emplace_back(*state_, saved, needs_state);
    return "";
  };
  context.commands.together(Command::Load, check, states);
  context.commands.together(Command::Load, [&] {
    for (Loader& loader : loaders) loader.run();
    return "";
  });
}

}  // namespace roundel::sparse
