#pragma once

#include <cstddef>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "bench/collective.hpp"
#include "roundel/tensor.hpp"

namespace roundel::bench {

/// What is timed. Arena is Roundel with its tensors in the arena; the others use the same buffers.
enum class Implementation { Roundel, Arena, Mpi, Nccl };

std::string_view to_string(Implementation implementation);

struct Options {
  std::vector<Collective> collectives;
  std::vector<Implementation> implementations;
  std::vector<std::size_t> sizes;
  DType dtype = DType::Float32;
  Compression compression = Compression::None;
  DeviceType device = DeviceType::Cpu;
  /// An allreduce of each size is cut into this many tensors.
  int tensors = 1;
  /// If 0, `seconds` decides the number.
  int iterations = 0;
  /// The time budget of one size, for all implementations together.
  double seconds = 2;
  int warmup = 3;
  bool json = false;
  /// If unset, the report goes to standard output.
  std::optional<std::string> output;

  [[nodiscard]] Compression compression_of(Collective collective) const;
  /// Leaves the arena out where the engine has no path for it.
  [[nodiscard]] std::vector<Implementation> implementations_of(Collective collective) const;
};

/// Returns nothing after writing --help to `out`. Throws an Error on a bad command line.
std::optional<Options> parse_options(int argc, char** argv, std::ostream& out);

}  // namespace roundel::bench
