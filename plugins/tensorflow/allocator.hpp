#pragma once

#include "roundel/roundel.h"
#include "tensorflow_api.hpp"

namespace roundel::tensorflow {

/// The allocator of a GPU kernel's device, which lives as long as the process. Null unless it is
/// TensorFlow's BFCAllocator. The others reserve no memory, or live only for one traced step.
const roundel_allocator* allocator_of(Context* context);

}  // namespace roundel::tensorflow
