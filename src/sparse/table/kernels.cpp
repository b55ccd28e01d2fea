#include "sparse/table/kernels.hpp"

#include "kernels/reducer.hpp"

namespace roundel::sparse::detail {

const Kernels& kernels() {
  static const Kernels* const chosen = [] {
#if defined(__x86_64__)
    const std::string_view fastest = roundel::detail::instruction_sets().back().name;
    if (fastest == "avx512") return &avx512::kKernels;
    if (fastest == "avx2") return &avx2::kKernels;
#endif
    return &baseline::kKernels;
  }();
  return *chosen;
}

}  // namespace roundel::sparse::detail
