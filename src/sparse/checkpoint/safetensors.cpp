#include "sparse/checkpoint/safetensors.hpp"

#include <array>
#include <bit>

#include <boost/json.hpp>

#include "sparse/table/tensors.hpp"
#include "util/byte_count.hpp"

namespace roundel::sparse::detail {
namespace {

namespace json = boost::json;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr std::string_view kMetadata = "__metadata__";
/// By DType. The format has no complex128.
constexpr std::array<std::string_view, 14> kTypeNames{"BOOL", "I8",  "I16", "I32", "I64",
                                                      "U8",   "U16", "U32", "U64", "F16",
                                                      "BF16", "F32", "F64", "C64"};

DType dtype_named(std::string_view name) {
  const auto* const found = std::ranges::find(kTypeNames, name);
  if (found == kTypeNames.end()) refuse("the dtype {} is unknown", name);
  return static_cast<DType>(found - kTypeNames.begin());
}

}  // namespace

ArrayWriter::ArrayWriter(const Path& path, const std::vector<Array>& arrays,
                         const std::string& text)
    : file_(path, File::Mode::Create) {
  json::object header;
  if (!text.empty()) header[kMetadata] = json::object{{"text", text}};
  std::uint64_t end = 0;
  for (const Array& array : arrays) {
    const auto type = static_cast<std::size_t>(array.dtype);
    if (type >= kTypeNames.size() || array.name == kMetadata) {
      refuse("safetensors cannot hold '{}', of {}", array.name, to_string(array.dtype));
    }
    header[array.name] = json::object{{"dtype", kTypeNames[type]},
                                      {"shape", json::value_from(array.shape)},
                                      {"data_offsets", json::array{end, end + array.bytes()}}};
    end += array.bytes();
  }
  std::string bytes = json::serialize(header);
  json::parse(bytes);  // It throws for a name that is not UTF-8, which could not be read back.
  bytes.resize(roundel::detail::round_up(bytes.size(), 8), ' ');
  const std::uint64_t length = bytes.size();
  expected_ = sizeof length + length + end;
  append(std::as_bytes(std::span(&length, 1)));
  append(std::as_bytes(std::span(bytes)));
}

void ArrayWriter::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto piece = bytes.first(std::min(bytes.size(), kPieceBytes - waiting_.size()));
    waiting_.insert(waiting_.end(), piece.begin(), piece.end());
    bytes = bytes.subspan(piece.size());
    if (waiting_.size() == kPieceBytes) flush();
  }
}

void ArrayWriter::flush() {
  checksum_.add(waiting_);
  file_.append(waiting_);
  written_ += waiting_.size();
  waiting_.clear();
}

FileRecord ArrayWriter::finish() {
  flush();
  if (written_ != expected_) {
    fail(ErrorCode::System, "{} got {} bytes of {}", file_.path().string(), written_, expected_);
  }
  file_.sync();
  return {file_.path().filename(), written_, checksum_.text()};
}

ArrayReader::ArrayReader(const Path& path) : file_(path, File::Mode::Read) {
  std::uint64_t length = 0;
  file_.read(0, std::as_writable_bytes(std::span(&length, 1)));
  std::string header(std::min(length, file_.size()), ' ');
  file_.read(sizeof length, std::as_writable_bytes(std::span(header)));
  try {
    parse(header, sizeof length + length);
  } catch (const std::exception& error) {
    refuse("{} is damaged: {}", path.string(), error.what());
  }
}

void ArrayReader::parse(std::string_view header, std::uint64_t data_offset) {
  const json::value parsed = json::parse(header);
  for (const auto& item : parsed.as_object()) {
    const json::value& fields = item.value();
    if (item.key() == kMetadata) {
      text_ = json::value_to<std::string>(fields.at("text"));
      continue;
    }
    const Stored stored{{item.key(), dtype_named(fields.at("dtype").as_string()),
                         json::value_to<std::vector<std::int64_t>>(fields.at("shape"))},
                        data_offset + fields.at("data_offsets").at(0).to_number<std::uint64_t>()};
    if (stored.offset > file_.size() || stored.array.bytes() > file_.size() - stored.offset) {
      refuse("'{}' reaches past its end", stored.array.name);
    }
    stored_.emplace(stored.array.name, stored);
  }
}

std::vector<Array> ArrayReader::arrays() const {
  std::vector<Array> arrays;
  arrays.reserve(stored_.size());
  for (const auto& [name, stored] : stored_) arrays.push_back(stored.array);
  return arrays;
}

std::int64_t ArrayReader::rows_of(const std::string& name, DType dtype,
                                  const std::vector<std::int64_t>& row_shape) const {
  if (const auto found = stored_.find(name); found != stored_.end()) {
    const std::span shape(found->second.array.shape);
    if (found->second.array.dtype == dtype && !shape.empty() &&
        std::ranges::equal(shape.subspan(1), row_shape)) {
      return shape.front();
    }
  }
  refuse("{} is damaged: '{}' is missing, or of another shape", file_.path().string(), name);
}

void ArrayReader::read_bytes(const std::string& name, std::uint64_t offset,
                             std::span<std::byte> bytes) const {
  file_.read(stored_.at(name).offset + offset, bytes);
}

}  // namespace roundel::sparse::detail
