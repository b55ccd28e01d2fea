#include "sparse/table/mapping.hpp"

#include <sys/mman.h>

#include "sparse/table/tensors.hpp"
#include "util/byte_count.hpp"

namespace roundel::sparse::detail {

using namespace roundel::detail;

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, bytes_);
}

void Mapping::grow(std::size_t bytes) {
  bytes = std::max(bytes, bytes_ + bytes_ / 4);
  // Round large sizes up to whole huge pages, which the kernel aligns and can remap without
  // splitting.
  bytes = round_up(bytes, bytes > kMiB ? 2 * kMiB : 64 * kKiB);
  void* const data = data_ == nullptr ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                                      : mremap(data_, bytes_, bytes, MREMAP_MAYMOVE);
  if (data == MAP_FAILED) {
    fail(ErrorCode::OutOfMemory, "cannot allocate {} for a table", format_byte_count(bytes));
  }
  madvise(data, bytes, MADV_HUGEPAGE);  // Rows are read at random.
  // Without this, writing to a row while a forked data loader is alive would copy its page.
  madvise(data, bytes, MADV_WIPEONFORK);
  data_ = data;
  bytes_ = bytes;
}

}  // namespace roundel::sparse::detail
