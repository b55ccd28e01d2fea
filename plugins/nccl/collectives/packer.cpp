#include "nccl/collectives/packer.hpp"

#include <utility>

#include "nccl/kernels/move_kernel.hpp"
#include "nccl/runtime/cuda.hpp"

namespace roundel::nccl {
namespace {

/// This fits a copy range's 32-bit count, even if the elements are counted in bytes.
constexpr std::size_t kLongestCopy = std::size_t{1} << 28;

}  // namespace

Packer::Packer(Conversion conversion)
    : conversion_(conversion),
      from_size_(size_of(conversion.from)),
      to_size_(size_of(conversion.to)) {
  const bool scales =
      conversion.factor != 1 || conversion.divisor != 1 || conversion.weight != nullptr;
  if (conversion.from == conversion.to && !scales) conversion_ = {};
}

void Packer::gather(const FusedView& fused, Range range, std::byte* to) {
  fused.for_each(range, [&](const std::byte* input, std::byte*, std::size_t at, std::size_t count) {
    move(input, to + at * to_size_, count);
  });
}

void Packer::scatter(const std::byte* from, const FusedView& fused, Range range) {
  fused.for_each(range,
                 [&](const std::byte*, std::byte* output, std::size_t at, std::size_t count) {
                   if (output != nullptr) move(from + at * from_size_, output, count);
                 });
}

void Packer::move(const std::byte* from, std::byte* to, std::size_t elements) {
  if (only_copies() && from == to) return;
  for (std::size_t done = 0; done < elements; done += kLongestCopy) {
    const std::size_t count = std::min(elements - done, kLongestCopy);
    copy_ranges_.push_back({from + done * from_size_, to + done * to_size_,
                            static_cast<std::uint32_t>(only_copies() ? count * from_size_ : count),
                            0});
  }
}

template <class Arguments>
void Packer::launch_some(std::size_t first, cudaStream_t stream) const {
  const unsigned unit = unit_length(size_of(conversion_.from), size_of(conversion_.to));
  Arguments arguments;
  arguments.conversion = conversion_;
  arguments.count = std::min(copy_ranges_.size() - first, Arguments::kCapacity);
  std::uint32_t blocks = 0;
  for (std::size_t index = 0; index < arguments.count; ++index) {
    CopyRange& copy_range = arguments.copy_ranges[index] = copy_ranges_[first + index];
    copy_range.block = std::exchange(blocks, blocks + blocks_for(copy_range.elements, unit));
  }
  check(launch(arguments, blocks, stream), "launching the kernel that packs");
}

void Packer::launch_in(cudaStream_t stream) {
  for (std::size_t first = 0; first < copy_ranges_.size(); first += LargeMove::kCapacity) {
    if (copy_ranges_.size() - first <= SmallMove::kCapacity) {
      launch_some<SmallMove>(first, stream);
    } else {
      launch_some<LargeMove>(first, stream);
    }
  }
  copy_ranges_.clear();
}

}  // namespace roundel::nccl
