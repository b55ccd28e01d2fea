#pragma once

#include <cstdint>

#include "roundel/roundel.h"
#include "roundel/tensor.hpp"

namespace roundel::detail {

/// The result points to the shape of `tensor`.
inline roundel_tensor to_c(const Tensor& tensor) {
  return {tensor.data,
          tensor.shape.data(),
          static_cast<std::int32_t>(tensor.shape.size()),
          static_cast<std::int32_t>(tensor.dtype),
          static_cast<std::int32_t>(tensor.device.type),
          tensor.device.index};
}

}  // namespace roundel::detail
