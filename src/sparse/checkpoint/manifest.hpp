// docs/checkpoints.md has the format.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "sparse/checkpoint/safetensors.hpp"

namespace roundel::sparse::detail {

struct ShardRecord {
  FileRecord file;
  /// Of a static table: the ids of the file's rows.
  std::int64_t first_id = 0;
  std::int64_t id_stride = 1;
};

struct TableRecord {
  std::string name;
  std::optional<std::int64_t> rows{};
  std::int64_t width = 0;
  std::int64_t steps = 0;
  std::uint64_t stream = 0;
  std::vector<std::string> state{};
  std::vector<ShardRecord> shards{};
};

struct Manifest {
  static constexpr const char* kFile = "manifest.json";
  static constexpr std::string_view kDataPrefix = "data-";

  /// The folder of the files, beside the manifest.
  std::string data;
  FileRecord dense{};
  std::vector<TableRecord> tables{};

  [[nodiscard]] std::string text() const;
  /// Throws an error that names `path` if the manifest is damaged or has a newer format.
  static Manifest parse(std::string_view text, const Path& path);
  /// The text of a checkpoint's manifest.
  static std::string read(const Path& folder);

  /// Throws if there is no such table, and lists those that there are.
  [[nodiscard]] const TableRecord& table(const std::string& name) const;
  /// Throws an error that names the file if it has changed since it was written.
  void verify(const Path& folder, const FileRecord& file) const;
};

/// Reads a shard's file, after checking that its arrays match the manifest.
class ShardReader : public ArrayReader {
 public:
  ShardReader(const Path& data_folder, const TableRecord& table, const ShardRecord& shard);

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::vector<std::int64_t> keys(std::int64_t first, std::int64_t count) const;

 private:
  ShardRecord shard_;
  bool is_dynamic_;
  std::int64_t size_;
};

// The arrays of a dynamic table's shard, beside its weight and state.
constexpr const char* kKeys = "keys";
constexpr const char* kLastSeen = "last_seen";
constexpr const char* kSightings = "sightings";
constexpr const char* kCandidates = "candidates";

inline std::int64_t rows_in_a_piece(std::size_t width) {
  return static_cast<std::int64_t>(kPieceBytes / (width * sizeof(float) + sizeof(std::int64_t)) +
                                   1);
}

}  // namespace roundel::sparse::detail
