#include "util/heap.hpp"

#include <algorithm>
#include <cstdlib>

#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::detail {

std::shared_ptr<void> allocate_on_heap(std::size_t bytes) {
  constexpr std::size_t kAlignment = 64;
  void* data =
      std::aligned_alloc(kAlignment, round_up(std::max<std::size_t>(bytes, 1), kAlignment));
  if (data == nullptr) fail(ErrorCode::OutOfMemory, "cannot allocate {}", format_byte_count(bytes));
  return {data, std::free};
}

Tensor tensor_on_heap(DType dtype, std::vector<std::int64_t> shape) {
  Tensor tensor{.dtype = dtype, .shape = std::move(shape)};
  tensor.owner = allocate_on_heap(byte_size(tensor));
  tensor.data = tensor.owner.get();
  return tensor;
}

}  // namespace roundel::detail
