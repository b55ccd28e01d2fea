#pragma once

#include <optional>
#include <string>
#include <vector>

#include "roundel/sparse/table.hpp"

namespace roundel::sparse::detail {

constexpr const char* kWeight = "weight";
constexpr std::int64_t kMostColumns = 1 << 20;

/// One of the arrays that have a row for each key.
struct RowArray {
  std::string name;
  std::size_t width = 0;
  float initial = 0;
  DType dtype = DType::Float32;

  [[nodiscard]] std::size_t row_bytes() const { return width * size_of(dtype); }
};

/// The weight, and then the optimizer's state.
std::vector<RowArray> parts_of(const TableOptions& options);

/// Throws for options that make no table in a job of this size.
void check(const TableOptions& options, int size);

/// Returns "100 x 8", or "dynamic x 8".
inline std::string describe_shape(std::optional<std::int64_t> rows, std::int64_t width) {
  return (rows ? std::to_string(*rows) : "dynamic") + " x " + std::to_string(width);
}

/// All that the ranks must agree on, in words.
std::string describe(const TableOptions& options);

}  // namespace roundel::sparse::detail
