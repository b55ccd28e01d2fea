#include <numeric>
#include <set>

#include "roundel/sparse/checkpoint.hpp"
#include "sparse/checkpoint/manifest.hpp"
#include "sparse/lookup/context_state.hpp"
#include "sparse/table/tensors.hpp"
#include "util/paths.hpp"

namespace roundel::sparse {
namespace {

using namespace detail;
namespace fs = std::filesystem;

template <class T>
void append(ArrayWriter& writer, const T* values, std::size_t count) {
  writer.append(std::as_bytes(std::span(values, count)));
}

std::vector<std::int64_t> positions_from(std::int64_t first, std::int64_t count) {
  std::vector<std::int64_t> positions(count);
  std::iota(positions.begin(), positions.end(), first);
  return positions;
}

FileRecord write_external(const Path& path, const SavedTable& saved, const TableState& table) {
  std::vector<Array> arrays;
  arrays.reserve(saved.arrays.size());
  for (const auto& [name, array] : saved.arrays) {
    arrays.push_back({name, DType::Float32, {table.size(), table.options().width}});
  }
  ArrayWriter writer(path, arrays);
  const std::int64_t piece = rows_in_a_piece(table.width());
  for (const auto& [name, array] : saved.arrays) {
    for (std::int64_t first = 0; first < table.size(); first += piece) {
      const auto positions = positions_from(first, std::min(piece, table.size() - first));
      const Tensor rows = array.read(tensor_of(positions));
      writer.append(std::as_bytes(floats_in(rows, positions.size() * table.width(), name)));
    }
  }
  return writer.finish();
}

FileRecord write_held(const Path& path, TableState& table) {
  const auto slots = table.is_dynamic() ? table.slots_by_key() : std::vector<std::int64_t>();
  const std::span<Record> candidates = table.candidates().records();
  std::vector<Array> arrays;
  if (table.is_dynamic()) {
    for (const char* name : {kKeys, kLastSeen, kSightings}) {
      arrays.push_back({name, DType::Int64, {table.size()}});
    }
    arrays.push_back({kCandidates, DType::Int64, {std::ssize(candidates), 3}});
  }
  for (const RowArray& part : table.parts()) {
    arrays.push_back(
        {part.name, DType::Float32, {table.size(), static_cast<std::int64_t>(part.width)}});
  }
  ArrayWriter writer(path, arrays);
  for (const auto field : {&Record::key, &Record::last_seen, &Record::sightings}) {
    for (const std::int64_t slot : slots)
      append(writer, &(table.residents().records()[slot].*field), 1);
  }
  writer.append(std::as_bytes(candidates));
  const std::int64_t piece = rows_in_a_piece(table.width());
  for (std::size_t part = 0; part < table.parts().size(); ++part) {
    for (std::int64_t first = 0; first < table.size(); first += piece) {
      std::vector<std::int64_t> some = positions_from(first, std::min(piece, table.size() - first));
      for (std::size_t at = 0; at < some.size() && table.is_dynamic(); ++at)
        some[at] = slots[some[at]];
      writer.append(elements<std::byte>(table.rows_at(some, part)));
    }
  }
  return writer.finish();
}

FileRecord write_dense(const Path& path, const DenseState& dense) {
  std::vector<Array> arrays;
  for (const auto& [name, tensor] : dense.tensors) {
    if (tensor.device.type != DeviceType::Cpu) refuse("'{}' must be in host memory", name);
    arrays.push_back({name, tensor.dtype, tensor.shape});
  }
  // Sorting by element size aligns every array for readers that map the file.
  std::ranges::sort(arrays, std::greater(), [](const Array& a) { return size_of(a.dtype); });
  ArrayWriter writer(path, arrays, dense.text);
  for (const Array& array : arrays)
    writer.append(elements<std::byte>(dense.tensors.at(array.name)));
  return writer.finish();
}

TableRecord record_of(const SavedTable& saved) {
  const TableState& table = *Access::state(saved.table);
  TableRecord record{saved.name,  table.options().rows, table.options().width,
                     table.steps, table.stream,         saved.table.state_names()};
  if (table.is_external() != saved.arrays.contains(kWeight)) {
    refuse("table '{}' must come with its 'weight' exactly if it is external", saved.name);
  }
  for (const auto& [name, array] : saved.arrays) {
    if (name != kWeight) record.state.push_back(name);
  }
  return record;
}

/// Returns a manifest of this rank's files alone.
Manifest write_own_files(const Path& folder, const std::string& data, int rank,
                         const std::vector<SavedTable>& tables, const DenseState& dense) {
  if (!fs::is_directory(folder / data)) {
    refuse("{} is not there: all ranks must save to one folder that they share",
           (folder / data).string());
  }
  Manifest manifest{data, {"dense.safetensors"}};
  if (rank == 0) manifest.dense = write_dense(folder / data / manifest.dense.name, dense);
  for (const SavedTable& saved : tables) {
    TableState& table = *Access::state(saved.table);
    const Path path =
        folder / data / fmt::format("table{}-rank{}.safetensors", manifest.tables.size(), rank);
    TableRecord& record = manifest.tables.emplace_back(record_of(saved));
    if (!table.owners().counts() || table.size() + table.candidates().size() == 0) continue;
    record.shards.push_back(
        {table.is_external() ? write_external(path, saved, table) : write_held(path, table),
         table.owners().first_id(), table.owners().stride()});
  }
  return manifest;
}

/// Removes what earlier saves have left, and nothing else.
void remove_data_but(const Path& folder, const std::string& kept) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    const std::size_t prefix = Manifest::kDataPrefix.size();
    if (name != kept && name.starts_with(Manifest::kDataPrefix) && name.size() == prefix + 16 &&
        name.find_first_not_of("0123456789abcdef", prefix) == std::string::npos) {
      fs::remove_all(entry.path(), ignored);
    }
  }
}

std::string current_data(const Path& folder) {
  if (!fs::exists(folder / Manifest::kFile)) return {};
  return Manifest::parse(Manifest::read(folder), folder / Manifest::kFile).data;
}

/// Returns the name of a new folder for the files.
std::string begin(const Path& folder) {
  fs::create_directories(folder);
  try {
    remove_data_but(folder, current_data(folder));
  } catch (const Error& error) {
    refuse("{}. It is not overwritten: remove it, or save elsewhere", error.what());
  }
  std::string data = std::string(Manifest::kDataPrefix) + unique_token();
  fs::create_directory(folder / data);
  return data;
}

void commit(const Path& folder, const std::vector<std::string>& manifests) {
  const Path path = folder / Manifest::kFile;
  Manifest whole = Manifest::parse(manifests.front(), path);
  for (std::size_t rank = 1; rank < manifests.size(); ++rank) {
    const Manifest part = Manifest::parse(manifests[rank], path);
    for (std::size_t index = 0; TableRecord& table : whole.tables) {
      const TableRecord& theirs = part.tables.at(index++);
      if (theirs.name != table.name || theirs.state != table.state) {
        fail(ErrorCode::Mismatch,
             "Mismatched save: ranks 0 and {} differ in the name or the "
             "optimizer's state of table '{}'",
             rank, table.name);
      }
      table.shards.insert(table.shards.end(), theirs.shards.begin(), theirs.shards.end());
    }
  }
  const File draft(folder / whole.data / Manifest::kFile, File::Mode::Create);
  const std::string text = whole.text();
  draft.append(std::as_bytes(std::span(text)));
  draft.sync();
  for (const Path& each : {folder / whole.data, folder}) File(each, File::Mode::Read).sync();
  replace(draft.path(), path);
  remove_data_but(folder, whole.data);
}

}  // namespace

void save(const Context& context, const Path& given, const std::vector<SavedTable>& tables,
          const DenseState& dense) {
  const Path folder = roundel::detail::local_path(given);
  ContextState& state = *Access::state(context);
  const auto lock = state.lock();
  const int rank = state.engine().rank();
  std::vector<TablePtr> states;
  std::set<std::string> names;
  for (const SavedTable& saved : tables) {
    states.push_back(state.own(saved.table));
    if (!names.insert(saved.name).second) refuse("two tables are called '{}'", saved.name);
  }
  const auto together = [&](const std::function<std::string()>& action) {
    return state.commands.together(Command::Save, action, states);
  };
  const std::string data = together([&] { return rank == 0 ? begin(folder) : ""; }).front();
  try {
    const std::vector<std::string> manifests =
        together([&] { return write_own_files(folder, data, rank, tables, dense).text(); });
    together([&] {
      if (rank == 0) commit(folder, manifests);
      return "";
    });
  } catch (const Error&) {
    // Remove the unfinished files, since the disk may be full.
    if (rank == 0) remove_data_but(folder, current_data(folder));
    throw;
  }
}

}  // namespace roundel::sparse
