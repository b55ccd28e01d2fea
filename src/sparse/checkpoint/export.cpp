#include <deque>
#include <queue>

#include "roundel/sparse/checkpoint.hpp"
#include "sparse/checkpoint/manifest.hpp"
#include "sparse/table/table_options.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse {
namespace {

using namespace detail;

/// Walks through a shard, whose keys ascend.
class Cursor {
 public:
  Cursor(const Path& data, const TableRecord& table, const ShardRecord& shard, bool with_rows)
      : reader_(data, table, shard),
        width_(with_rows ? table.width : 0),
        piece_(rows_in_a_piece(table.width) / std::ssize(table.shards) + 1) {}

  /// Returns false at the end.
  bool advance() {
    if (++at_ < std::ssize(keys_)) return true;
    first_ += std::ssize(keys_);
    keys_ = reader_.keys(first_, std::min(piece_, reader_.size() - first_));
    rows_.resize(keys_.size() * width_);
    reader_.read(kWeight, first_ * width_, std::span(rows_));
    at_ = 0;
    return !keys_.empty();
  }
  [[nodiscard]] const std::int64_t& key() const { return keys_[at_]; }
  [[nodiscard]] std::span<const std::byte> key_or_row() const {
    if (width_ == 0) return std::as_bytes(std::span(&key(), 1));
    return std::as_bytes(std::span(rows_).subspan(at_ * width_, width_));
  }

 private:
  ShardReader reader_;
  std::int64_t width_;
  std::int64_t piece_;
  std::int64_t first_ = 0;
  std::int64_t at_ = 0;
  std::vector<std::int64_t> keys_;
  std::vector<float> rows_;
};

void append_merged(ArrayWriter& writer, const Path& data, const TableRecord& table, bool rows) {
  std::deque<Cursor> cursors;
  const auto is_later = [](Cursor* left, Cursor* right) { return left->key() > right->key(); };
  std::priority_queue<Cursor*, std::vector<Cursor*>, decltype(is_later)> queue;
  for (const ShardRecord& shard : table.shards) {
    if (cursors.emplace_back(data, table, shard, rows).advance()) queue.push(&cursors.back());
  }
  while (!queue.empty()) {
    Cursor* const next = queue.top();
    queue.pop();
    writer.append(next->key_or_row());
    if (next->advance()) queue.push(next);
  }
}

}  // namespace

void export_table(const Path& folder, const std::string& table, const Path& file) {
  const Path draft = file.string() + "." + unique_token();
  try {
    const Manifest manifest = Manifest::parse(Manifest::read(folder), folder / Manifest::kFile);
    const TableRecord& record = manifest.table(table);
    const Path data = folder / manifest.data;
    std::int64_t rows = 0;
    for (const ShardRecord& shard : record.shards) {
      manifest.verify(folder, shard.file);
      rows += ShardReader(data, record, shard).size();
    }
    std::vector<Array> arrays{{kWeight, DType::Float32, {rows, record.width}}};
    if (!record.rows) arrays.insert(arrays.begin(), {kKeys, DType::Int64, {rows}});
    ArrayWriter writer(draft, arrays);
    for (const Array& array : arrays) append_merged(writer, data, record, array.name == kWeight);
    writer.finish();
    replace(draft, file);
  } catch (const std::exception& error) {
    std::error_code ignored;
    std::filesystem::remove(draft, ignored);
    if (dynamic_cast<const Error*>(&error) != nullptr) throw;
    fail(ErrorCode::System, "{}", error.what());
  }
}

}  // namespace roundel::sparse
