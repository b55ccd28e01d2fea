#include "collectives/fused_view.hpp"

#include "kernels/processor.hpp"
#include "kernels/reducer.hpp"
#include "kernels/stream_copy.hpp"

namespace roundel::detail {

void FusedView::read(Range range, std::byte* to) const {
  for_each(range, [&](const Span& span) {
    codec_.encode(input(span), to + (span.position - range.begin) * element_size(), span.elements);
  });
}

// Between AMD's chiplets, writing to a cache line that another core has read is slower than writing
// to memory.
void FusedView::publish(Range range, std::byte* to) const {
  if (compressed() || !runs_on_amd()) return read(range, to);
  for_each(range, [&](const Span& span) {
    stream_copy(to + (span.position - range.begin) * element_size(), input(span),
                span.elements * element_size());
  });
}

void FusedView::write(Range range, const std::byte* from) const {
  for_each(range, [&](const Span& span) {
    if (tensors_[span.tensor].output == nullptr) return;
    codec_.decode(from + (span.position - range.begin) * element_size(), output(span),
                  span.elements);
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
