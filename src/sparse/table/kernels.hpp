// The loops over rows. Each instruction set has a build of them, and all give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::sparse::detail {

/// `to = factor * from`, or with `adds`, `to += factor * from`.
struct RowCopy {
  float* to;
  const float* from;
  float factor;
  bool adds;
};

struct Update {
  float* row;
  float* first_state;
  float* second_state;
  const float* gradient;
};

struct Rule {
  /// For Adam, with the bias correction in it.
  float rate;
  float scale;
  float epsilon;
  float one_minus_beta1;
  float one_minus_beta2;
};

struct Kernels {
  using Updater = void (*)(const Update*, std::size_t count, std::size_t width, Rule);
  using Sampler = void (*)(float* row, std::size_t width, std::uint64_t seed);

  void (*move)(const RowCopy*, std::size_t count, std::size_t width);
  /// Only copies, past the cache. The rows that it writes must be whole cache lines.
  void (*stream)(const RowCopy*, std::size_t count, std::size_t width);
  double (*dot)(const float*, const float*, std::size_t count);
  Updater sgd;
  Updater adagrad;
  Updater rowwise_adagrad;
  Updater adam;
  Sampler normal;
  /// Between -1 and 1.
  Sampler uniform;
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

/// The fastest build that this processor supports.
const Kernels& kernels();

}  // namespace roundel::sparse::detail
