#pragma once

#include <cstddef>

namespace roundel::detail {

/// memcpy for a target that is not in the cache and will not be read soon. A large copy bypasses
/// the cache, which spares reading the old contents first.
void stream_copy(void* to, const void* from, std::size_t bytes);

/// Like memcpy.
void cached_copy(void* to, const void* from, std::size_t bytes);

/// The faster of the two copies above, for a destination that other cores read repeatedly.
void copy_for_other_cores(void* to, const void* from, std::size_t bytes);

}  // namespace roundel::detail
