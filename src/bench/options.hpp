#pragma once

#include <cstddef>
#include <optional>
#include <ostream>
#include <vector>

#include "roundel/tensor.hpp"

namespace roundel::bench {

struct Options {
  std::vector<std::size_t> sizes;
  DType dtype = DType::Float32;
  /// 0 chooses by size.
  int iterations = 0;
  int warmup = 3;
  bool json = false;
};

/// Gives nothing after writing --help to `out`. Throws an Error on a bad command line.
std::optional<Options> parse_options(int argc, char** argv, std::ostream& out);

}  // namespace roundel::bench
