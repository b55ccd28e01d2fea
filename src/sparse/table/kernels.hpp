// The loops over rows. Each instruction set has a build of them, and all give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::sparse::detail {

/// `to = factor * from`, or with `adds`, `to += factor * from`.
struct RowCopy {
  float* to;
  /// Floats, or for a kernel that widens, numbers of 16 bits.
  const void* from;
  float factor;
  bool adds;
};

/// Rounds each float up or down, with the odds that keep its mean.
struct Rounding {
  std::uint16_t* to;
  const float* from;
  std::uint32_t seed;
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
  /// For Adam: what weight decay leaves of a row.
  float kept = 1;
  // For Ftrl.
  float l1 = 0;
  float l2 = 0;
  float l2_shrinkage = 0;
};

struct Kernels {
  using Updater = void (*)(const Update*, std::size_t count, std::size_t width, Rule);
  using Sampler = void (*)(float* row, std::size_t width, std::uint64_t seed);

  using Mover = void (*)(const RowCopy*, std::size_t count, std::size_t width);
  /// For rows of 16 bits.
  struct Narrow {
    Mover widen;
    void (*round)(const Rounding*, std::size_t count, std::size_t width);
  };

  Mover move;
  /// Only copies, past the cache. The rows that it writes must be whole cache lines.
  Mover stream;
  double (*dot)(const float*, const float*, std::size_t count);
  Updater sgd;
  Updater adagrad;
  Updater rowwise_adagrad;
  Updater adam;
  Updater ftrl;
  Sampler normal;
  /// Between -1 and 1.
  Sampler uniform;
  Narrow bfloat16;
  Narrow float16;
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
