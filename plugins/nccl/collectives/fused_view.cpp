#include "nccl/collectives/fused_view.hpp"

#include <cstdint>

namespace roundel::nccl {
namespace {

/// Packing and unpacking this much takes about as long as one more call of NCCL's.
constexpr std::size_t kLargeBytes = 16 * detail::kMiB;

/// Tracks whether tensors are contiguous: each must start where the previous one ended.
template <class Byte>
struct ContiguousRun {
  Byte* start = nullptr;

  void extend(Byte* next, std::size_t offset) {
    if (offset == 0) start = next;
    const auto address = [](Byte* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); };
    if (address(next) != address(start) + offset) start = nullptr;
  }
};

template <class Byte>
Byte* joint(std::span<const FusedView> views, Range range,
            Byte* (FusedView::*locate)(Range) const) {
  ContiguousRun<Byte> run;
  for (std::size_t offset = 0; const FusedView& fused : views) {
    if (fused.all().end < range.end) return nullptr;
    run.extend((fused.*locate)(range), offset);
    offset += range.size() * fused.element_size();
  }
  return run.start;
}

}  // namespace

const std::byte* joint_input(std::span<const FusedView> views, Range range) {
  return joint(views, range, &FusedView::contiguous_input);
}

std::byte* joint_output(std::span<const FusedView> views, Range range) {
  return joint(views, range, &FusedView::contiguous_output);
}

FusedView::FusedView(const roundel_parcel& fused, std::size_t element_size)
    : pieces_(fused.pieces, fused.pieces + fused.count), element_size_(element_size) {
  ends_.reserve(pieces_.size());
  for (const roundel_piece& piece : pieces_)
    ends_.push_back(all().end + piece.bytes / element_size);
}

std::vector<Range> FusedView::windows(std::size_t most, std::size_t most_alone) const {
  std::vector<Range> windows;
  std::size_t done = 0;
  const auto cut_until = [&](std::size_t end, std::size_t length) {
    for (; done < end; done = windows.back().end)
      windows.push_back(Range{done, end}.chunk(0, length));
  };
  for (std::size_t index = 0; index < pieces_.size(); ++index) {
    const std::size_t bytes = pieces_[index].bytes;
    if (bytes < std::min(kLargeBytes, most * element_size_)) continue;
    cut_until(ends_[index] - bytes / element_size_, most);
    cut_until(ends_[index], most_alone);
  }
  cut_until(all().end, most);
  return windows;
}

const std::byte* FusedView::contiguous_input(Range range) const {
  ContiguousRun<const std::byte> run;
  for_each(range, [&](const std::byte* input, std::byte*, std::size_t at, std::size_t) {
    run.extend(input, at * element_size_);
  });
  return run.start;
}

std::byte* FusedView::contiguous_output(Range range) const {
  ContiguousRun<std::byte> run;
  for_each(range, [&](const std::byte*, std::byte* output, std::size_t at, std::size_t) {
    run.extend(output, at * element_size_);
  });
  return run.start;
}

}  // namespace roundel::nccl
