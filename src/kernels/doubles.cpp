#include "kernels/doubles.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/reducer.hpp"

namespace roundel::detail {

void load_doubles(DType dtype, const std::byte* from, double* to, std::size_t elements) {
  if (dtype == DType::Float64) {
    std::memcpy(to, from, elements * sizeof(double));
  } else if (dtype == DType::Float32) {
    std::array<float, kDoublesInBlock> floats;
    std::memcpy(floats.data(), from, elements * sizeof(float));
    std::copy_n(floats.begin(), elements, to);
  } else {
    const Cast widen = instruction_sets().back().casts(DType::Float64, dtype).widen;
    widen(from, reinterpret_cast<std::byte*>(to), elements);
  }
}

}  // namespace roundel::detail
