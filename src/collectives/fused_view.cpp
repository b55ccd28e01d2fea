#include "collectives/fused_view.hpp"

#include "kernels/copy.hpp"
#include "kernels/reducer.hpp"

namespace roundel::detail {
namespace {

/// Outputs this large would leave the cache before they are read.
constexpr std::size_t kLeastUncached = 16 * kMiB;

}  // namespace

void FusedView::read(Range range, std::byte* to) const {
  for_each(range, [&](const Span& span) {
    codec_.encode(input(span), to + (span.position - range.begin) * element_size(), span.elements);
  });
}

void FusedView::publish(Range range, std::byte* to) const {
  if (compressed()) return read(range, to);
  for_each(range, [&](const Span& span) {
    copy_for_other_cores(to + (span.position - range.begin) * element_size(), input(span),
                         span.elements * element_size());
  });
}

void FusedView::copy_out(const Span& span, const std::byte* from) const {
  if (compressed() || all().size() * element_size() < kLeastUncached)
    return codec_.decode(from, output(span), span.elements);
  stream_copy(output(span), from, span.elements * element_size());
}

void FusedView::write(Range range, const std::byte* from) const {
  for_each(range, [&](const Span& span) {
    if (tensors_[span.tensor].output == nullptr) return;
    copy_out(span, from + (span.position - range.begin) * element_size());
  });
}

void FusedView::swap_copy(Range leaving, Range coming, std::byte* room) const {
  if (compressed() || leaving.size() != coming.size()) {
    write(leaving, room);
    return read(coming, room);
  }
  const SwapCopy kernel = instruction_sets().back().swap_copy;
  for_each(leaving, [&](const Span& old) {
    const std::size_t first = coming.begin + (old.position - leaving.begin);
    for_each({first, first + old.elements}, [&](const Span& fresh) {
      kernel(room + (fresh.position - coming.begin) * element_size(),
             output(old) + (fresh.position - first) * element_size(), input(fresh),
             fresh.elements * element_size());
    });
  });
}

}  // namespace roundel::detail
