#pragma once

#include "roundel/tensor.hpp"

namespace roundel::python {

/// An uninitialised tensor in the arena that acts like ordinary memory under fork(): the child gets
/// a copy of its own. Unlike a caller of `empty`, the program does not expect this memory to be
/// shared.
Tensor empty_gradient(DType dtype, std::vector<std::int64_t> shape);

}  // namespace roundel::python
