// A resource handle is a tensor that stands for a C++ object, which lives as long as the tensor
// does.
#pragma once

#include <any>

#include "tensors.hpp"

namespace roundel::tensorflow {

TensorRef make_resource_handle(std::any object);

/// Throws if the object has gone.
std::any object_of(const TensorRef& handle);

}  // namespace roundel::tensorflow
