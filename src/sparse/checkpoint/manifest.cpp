#include "sparse/checkpoint/manifest.hpp"

#include <boost/json.hpp>
#include <fmt/ranges.h>

#include "sparse/table/table_options.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {
namespace {

namespace json = boost::json;

constexpr std::string_view kFormat = "roundel.sparse";
constexpr std::int64_t kVersion = 1;
constexpr std::uint64_t kMostManifestBytes = std::uint64_t{1} << 30;

/// The first line holds the checksum of all that follows it.
std::string first_line_for(std::string_view rest) {
  Checksum sum;
  sum.add(std::as_bytes(std::span(rest)));
  return fmt::format("{{\"checksum\":\"{}\",\n", sum.text());
}

json::object to_json(const FileRecord& file) {
  return {{"file", file.name}, {"bytes", file.bytes}, {"checksum", file.checksum}};
}

json::object to_json(const TableRecord& table) {
  json::array shards;
  for (const ShardRecord& shard : table.shards) {
    json::object& fields = shards.emplace_back(to_json(shard.file)).as_object();
    if (table.rows) fields.insert({{"first_id", shard.first_id}, {"id_stride", shard.id_stride}});
  }
  json::object fields{{"name", table.name},
                      {"rows", nullptr},
                      {"width", table.width},
                      {"steps", table.steps},
                      {"stream", fmt::format("{:016x}", table.stream)},
                      {"state", json::value_from(table.state)},
                      {"shards", std::move(shards)}};
  if (table.rows) fields["rows"] = *table.rows;
  return fields;
}

template <class T>
T field(const json::value& fields, std::string_view name) {
  return json::value_to<T>(fields.at(name));
}

std::string file_name_in(const json::value& fields, std::string_view key) {
  auto name = field<std::string>(fields, key);
  if (name.empty() || name.front() == '.' || name.find('/') != std::string::npos) {
    refuse("'{}' is not the name of a file", name);
  }
  return name;
}

FileRecord file_from(const json::value& fields) {
  return {file_name_in(fields, "file"), field<std::uint64_t>(fields, "bytes"),
          field<std::string>(fields, "checksum")};
}

TableRecord table_from(const json::value& fields) {
  TableRecord table{field<std::string>(fields, "name"),
                    std::nullopt,
                    field<std::int64_t>(fields, "width"),
                    field<std::int64_t>(fields, "steps"),
                    std::stoull(field<std::string>(fields, "stream"), nullptr, 16),
                    field<std::vector<std::string>>(fields, "state")};
  if (table.width < 1 || table.width > kMostColumns) refuse("a table is {} wide", table.width);
  if (!fields.at("rows").is_null()) table.rows = field<std::int64_t>(fields, "rows");
  for (const json::value& shard : fields.at("shards").as_array()) {
    table.shards.push_back({file_from(shard)});
    if (!table.rows) continue;
    table.shards.back().first_id = field<std::int64_t>(shard, "first_id");
    table.shards.back().id_stride = field<std::int64_t>(shard, "id_stride");
  }
  return table;
}

}  // namespace

std::string Manifest::text() const {
  json::array records;
  for (const TableRecord& table : tables) records.emplace_back(to_json(table));
  const json::object fields{{"format", kFormat},
                            {"version", kVersion},
                            {"data", data},
                            {"dense", to_json(dense)},
                            {"tables", std::move(records)}};
  const std::string rest = json::serialize(fields).substr(1) + "\n";
  return first_line_for(rest) + rest;
}

Manifest Manifest::parse(std::string_view text, const Path& path) {
  std::int64_t version = 0;
  try {
    const json::value fields = json::parse(text);
    if (field<std::string>(fields, "format") != kFormat) refuse("it is of another format");
    version = field<std::int64_t>(fields, "version");
    if (version <= kVersion) {
      if (!text.starts_with(first_line_for(text.substr(text.find('\n') + 1)))) {
        refuse("it does not match its checksum");
      }
      Manifest manifest{file_name_in(fields, "data"), file_from(fields.at("dense"))};
      for (const json::value& table : fields.at("tables").as_array()) {
        manifest.tables.push_back(table_from(table));
      }
      return manifest;
    }
  } catch (const Error& error) {
    refuse("{} is damaged: {}", path.string(), error.what());
  } catch (const std::exception&) {
    refuse("{} is damaged, or not the manifest of a checkpoint", path.string());
  }
  refuse("{} has format version {}, but this Roundel reads up to {}: upgrade it", path.string(),
         version, kVersion);
}

std::string Manifest::read(const Path& folder) {
  const Path path = folder / kFile;
  if (!exists(path)) refuse("there is no complete checkpoint: {} is missing", path.string());
  const File file(path, File::Mode::Read);
  std::string text(std::min(file.size(), kMostManifestBytes), ' ');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

const TableRecord& Manifest::table(const std::string& name) const {
  std::vector<std::string> names;
  for (const TableRecord& table : tables) {
    if (table.name == name) return table;
    names.push_back(table.name);
  }
  refuse("the checkpoint has no table '{}', but {}", name, names);
}

void Manifest::verify(const Path& folder, const FileRecord& file) const {
  const Path path = folder / data / file.name;
  if (!exists(path)) refuse("the checkpoint is incomplete: {} is missing", path.string());
  const File found(path, File::Mode::Read);
  if (found.size() != file.bytes) {
    refuse("{} is damaged: it has {} bytes, and had {}", path.string(), found.size(), file.bytes);
  }
  if (found.checksum() != file.checksum) {
    refuse("{} is damaged: it does not match its checksum", path.string());
  }
}

ShardReader::ShardReader(const Path& data_folder, const TableRecord& table,
                         const ShardRecord& shard)
    : ArrayReader(data_folder / shard.file.name),
      shard_(shard),
      is_dynamic_(!table.rows),
      size_(rows_of(kWeight, DType::Float32, {table.width})) {
  bool fits = true;
  if (is_dynamic_) {
    for (const char* name : {kKeys, kLastSeen, kSightings}) {
      fits &= rows_of(name, DType::Int64, {}) == size_;
    }
  } else if (size_ > 0) {
    fits = shard.first_id >= 0 && shard.first_id < *table.rows && shard.id_stride > 0 &&
           (*table.rows - 1 - shard.first_id) / shard.id_stride >= size_ - 1;
  }
  if (!fits) refuse("{} does not fit its manifest", (data_folder / shard.file.name).string());
}

std::vector<std::int64_t> ShardReader::keys(std::int64_t first, std::int64_t count) const {
  std::vector<std::int64_t> keys(count);
  if (is_dynamic_) {
    read(kKeys, first, std::span(keys));
  } else {
    for (std::int64_t& key : keys) key = shard_.first_id + first++ * shard_.id_stride;
  }
  return keys;
}

}  // namespace roundel::sparse::detail
