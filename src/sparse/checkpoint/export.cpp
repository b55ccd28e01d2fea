// Exports of whole tables, and deltas between them. docs/serving.md has the formats.
#include <boost/json.hpp>

#include "roundel/sparse/checkpoint.hpp"
#include "sparse/checkpoint/manifest.hpp"
#include "sparse/checkpoint/merged_rows.hpp"
#include "sparse/table/table_options.hpp"
#include "sparse/table/tensors.hpp"
#include "util/paths.hpp"

namespace roundel::sparse {
namespace {

using namespace detail;
using roundel::detail::local_path;
namespace json = boost::json;

constexpr std::string_view kDeltaFormat = "roundel.delta";
constexpr std::int64_t kDeltaVersion = 1;
constexpr const char* kRemoved = "removed";

/// A table at one moment, in a checkpoint's shards or in an export and its deltas.
struct Snapshot {
  std::vector<Layer> layers;
  bool is_dynamic = false;
  std::int64_t width = 0;
  std::int64_t rows = 0;
  /// Distinguishes snapshots with equal rows. Exports from version 0.1.0 lack it, and count as 0.
  std::int64_t steps = 0;

  [[nodiscard]] MergedRows read(bool with_rows = true) const { return {layers, width, with_rows}; }
  [[nodiscard]] std::string shape() const {
    return describe_shape(is_dynamic ? std::nullopt : std::optional(rows), width);
  }
};

std::span<const std::byte> bytes_of(const std::int64_t& key) {
  return std::as_bytes(std::span(&key, 1));
}

/// Counts the rows too.
std::string checksum_of(Snapshot& snapshot) {
  Checksum sum;
  snapshot.rows = 0;
  for (MergedRows rows = snapshot.read(); rows.advance(); ++snapshot.rows) {
    sum.add(bytes_of(rows.key()));
    sum.add(rows.row());
  }
  return sum.text();
}

Snapshot from_checkpoint(const Path& folder, const std::string& table) {
  const Manifest manifest = Manifest::parse(Manifest::read(folder), folder / Manifest::kFile);
  const TableRecord& record = manifest.table(table);
  Snapshot snapshot{{}, !record.rows, record.width, 0, record.steps};
  for (const ShardRecord& shard : record.shards) {
    manifest.verify(folder, shard.file);
    snapshot.rows += ShardReader(folder / manifest.data, record, shard).size();
    snapshot.layers.push_back({folder / manifest.data / shard.file.name,
                               record.rows ? nullptr : kKeys, shard.first_id, shard.id_stride});
  }
  return snapshot;
}

/// The metadata of an export or a delta.
struct Header {
  std::int64_t steps = 0;
  bool is_delta = false;
  /// Only for a delta: the table's checksum after it, and the table that it applies to.
  std::string checksum{};
  std::int64_t base_steps = 0;
  std::string base_checksum{};

  [[nodiscard]] std::string text() const {
    if (!is_delta) return json::serialize(json::object{{"steps", steps}});
    return json::serialize(json::object{{"format", kDeltaFormat},
                                        {"version", kDeltaVersion},
                                        {"steps", steps},
                                        {"checksum", checksum},
                                        {"base_steps", base_steps},
                                        {"base_checksum", base_checksum}});
  }

  static Header of(const Path& file) try {
    const std::string text = ArrayReader(file).text();
    if (text.empty()) return {};
    const json::object fields = json::parse(text).as_object();
    const auto number = [&](const char* name) { return fields.at(name).as_int64(); };
    if (!fields.contains("format")) return {number("steps")};
    if (number("version") > kDeltaVersion) {
      refuse("{} is a delta of a newer format: upgrade Roundel", file.string());
    }
    return {number("steps"), true, json::value_to<std::string>(fields.at("checksum")),
            number("base_steps"), json::value_to<std::string>(fields.at("base_checksum"))};
  } catch (const Error&) {
    throw;
  } catch (const std::exception&) {
    refuse("{} is damaged, or is neither an export nor a delta", file.string());
  }
};

Snapshot from_export(const Path& file) {
  const Header header = Header::of(file);
  if (header.is_delta) {
    refuse("{} is a delta: give the full export first, and then its deltas", file.string());
  }
  Snapshot snapshot{.layers = {}, .steps = header.steps};
  for (const Array& array : ArrayReader(file).arrays()) {
    snapshot.is_dynamic |= array.name == kKeys;
    if (array.name == kWeight && array.shape.size() == 2) snapshot.width = array.shape.back();
  }
  if (snapshot.width < 1) refuse("{} is not an export of a table", file.string());
  snapshot.layers.push_back({file, snapshot.is_dynamic ? kKeys : nullptr});
  return snapshot;
}

/// Adds the deltas to an export, and returns the checksum of the result.
std::string add_deltas(Snapshot& snapshot, std::span<const Path> deltas) {
  std::string checksum = checksum_of(snapshot);
  for (const Path& given : deltas) {
    const Path file = local_path(given);
    const Header header = Header::of(file);
    if (!header.is_delta) refuse("{} is a full export, and not a delta", file.string());
    if (header.base_checksum != checksum || header.base_steps != snapshot.steps) {
      refuse(
          "{} leads from step {} to step {}, and was not made from the rows before it, which are "
          "of step {}. A delta is missing, repeated or out of order, or belongs to another export",
          file.string(), header.base_steps, header.steps, snapshot.steps);
    }
    snapshot.layers.push_back({.file = file, .keys = kRemoved, .removes = true});
    snapshot.layers.push_back({file, kKeys});
    std::tie(checksum, snapshot.steps) = std::pair(header.checksum, header.steps);
  }
  if (!deltas.empty() && checksum_of(snapshot) != checksum) {
    refuse("a delta is damaged: the rows do not match the checksum in {}", deltas.back().string());
  }
  return checksum;
}

void write_export(const Snapshot& snapshot, const Path& file) {
  std::vector<Array> arrays{{kWeight, DType::Float32, {snapshot.rows, snapshot.width}}};
  if (snapshot.is_dynamic) arrays.insert(arrays.begin(), {kKeys, DType::Int64, {snapshot.rows}});
  ArrayWriter writer(file, arrays, Header{snapshot.steps}.text());
  for (const Array& array : arrays) {
    const bool is_weight = array.name == kWeight;
    for (MergedRows rows = snapshot.read(is_weight); rows.advance();) {
      writer.append(is_weight ? rows.row() : bytes_of(rows.key()));
    }
  }
  writer.finish();
}

struct Changes {
  std::vector<std::int64_t> changed;
  std::vector<std::int64_t> removed;
};

Changes changes_between(const Snapshot& earlier, const Snapshot& later) {
  Changes changes;
  MergedRows old = earlier.read();
  bool has_old = old.advance();
  for (MergedRows rows = later.read(); rows.advance();) {
    for (; has_old && old.key() < rows.key(); has_old = old.advance()) {
      changes.removed.push_back(old.key());
    }
    const bool was_there = has_old && old.key() == rows.key();
    if (!was_there || !std::ranges::equal(old.row(), rows.row())) {
      changes.changed.push_back(rows.key());
    }
    if (was_there) has_old = old.advance();
  }
  for (; has_old; has_old = old.advance()) changes.removed.push_back(old.key());
  return changes;
}

void write_delta(const Snapshot& earlier, const Snapshot& later, const Header& header,
                 const Path& file) {
  const auto [changed, removed] = changes_between(earlier, later);
  ArrayWriter writer(file,
                     {{kKeys, DType::Int64, {std::ssize(changed)}},
                      {kRemoved, DType::Int64, {std::ssize(removed)}},
                      {kWeight, DType::Float32, {std::ssize(changed), later.width}}},
                     header.text());
  writer.append(std::as_bytes(std::span(changed)));
  writer.append(std::as_bytes(std::span(removed)));
  auto next = changed.begin();
  for (MergedRows rows = later.read(); next != changed.end() && rows.advance();) {
    if (rows.key() != *next) continue;
    writer.append(rows.row());
    ++next;
  }
  writer.finish();
}

/// Calls `write` with a temporary path beside `file`, and replaces `file` only if that succeeds.
void replace_with(const Path& file, const std::function<void(const Path&)>& write) {
  const Path draft = file.string() + "." + unique_token();
  try {
    write(draft);
    replace(draft, file);
  } catch (const std::exception& error) {
    std::error_code ignored;
    std::filesystem::remove(draft, ignored);
    if (dynamic_cast<const Error*>(&error) != nullptr) throw;
    fail(ErrorCode::System, "{}", error.what());
  }
}

}  // namespace

void export_table(const Path& folder, const std::string& table, const Path& file) {
  replace_with(local_path(file), [&](const Path& draft) {
    write_export(from_checkpoint(local_path(folder), table), draft);
  });
}

void export_delta(const Path& folder, const std::string& table, const Path& file,
                  const std::vector<Path>& since) {
  if (since.empty()) refuse("a delta needs an earlier export to start from");
  const Path target = local_path(file);
  replace_with(target, [&](const Path& draft) {
    Snapshot earlier = from_export(local_path(since.front()));
    const std::string base_checksum = add_deltas(earlier, std::span(since).subspan(1));
    for (const Layer& layer : earlier.layers) {
      if (exists(target) && equivalent(target, layer.file)) {
        refuse("the delta would overwrite {}, which it needs: give it a new name", target.string());
      }
    }
    Snapshot later = from_checkpoint(local_path(folder), table);
    if (later.shape() != earlier.shape()) {
      refuse("table '{}' is {}, but {} in {}", table, later.shape(), earlier.shape(),
             since.front().string());
    }
    const Header header{later.steps, true, checksum_of(later), earlier.steps, base_checksum};
    write_delta(earlier, later, header, draft);
  });
}

void apply_deltas(const Path& file, const std::vector<Path>& deltas) {
  std::error_code missing;  // Opening the file reports it.
  Path target = canonical(local_path(file), missing);
  if (missing) target = local_path(file);
  replace_with(target, [&](const Path& draft) {
    Snapshot snapshot = from_export(target);
    add_deltas(snapshot, deltas);
    write_export(snapshot, draft);
    permissions(draft, status(target).permissions());
  });
}

}  // namespace roundel::sparse
