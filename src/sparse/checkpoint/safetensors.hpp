// The safetensors format: the length of a JSON header, the header, and the arrays' bytes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "roundel/tensor.hpp"
#include "sparse/checkpoint/file.hpp"

namespace roundel::sparse::detail {

struct Array {
  std::string name;
  DType dtype = DType::Float32;
  std::vector<std::int64_t> shape{};

  [[nodiscard]] std::size_t bytes() const { return byte_size({nullptr, dtype, shape}); }
};

/// A manifest's entry for one file.
struct FileRecord {
  std::string name;
  std::uint64_t bytes = 0;
  std::string checksum{};
};

class ArrayWriter {
 public:
  ArrayWriter(const Path& path, const std::vector<Array>& arrays, const std::string& text = {});

  /// The arrays' bytes must come in their order.
  void append(std::span<const std::byte> bytes);
  FileRecord finish();

 private:
  void flush();

  File file_;
  Checksum checksum_;
  std::vector<std::byte> waiting_;
  std::uint64_t written_ = 0;
  std::uint64_t expected_ = 0;
};

class ArrayReader {
 public:
  explicit ArrayReader(const Path& path);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] std::vector<Array> arrays() const;
  /// Throws unless the file has this array, with this dtype and this shape after its first axis.
  [[nodiscard]] std::int64_t rows_of(const std::string& name, DType dtype,
                                     const std::vector<std::int64_t>& row_shape) const;
  /// Fills `values`, from this element on.
  template <class T>
  void read(const std::string& name, std::uint64_t first, std::span<T> values) const {
    read_bytes(name, first * sizeof(T), std::as_writable_bytes(values));
  }

 private:
  struct Stored {
    Array array;
    std::uint64_t offset = 0;
  };

  void parse(std::string_view header, std::uint64_t data_offset);
  void read_bytes(const std::string& name, std::uint64_t offset, std::span<std::byte> bytes) const;

  File file_;
  std::map<std::string, Stored> stored_;
  std::string text_;
};

}  // namespace roundel::sparse::detail
