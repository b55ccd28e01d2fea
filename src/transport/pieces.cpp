#include "transport/pieces.hpp"

namespace roundel::detail {

void Pieces::read(Range range, std::byte* to) const {
  for_each(range, [&](const Span& span) {
    codec_.encode(input(span), to + (span.position - range.begin) * element_size(), span.elements);
  });
}

void Pieces::write(Range range, const std::byte* from) const {
  for_each(range, [&](const Span& span) {
    if (tensors_[span.tensor].output == nullptr) return;
    codec_.decode(from + (span.position - range.begin) * element_size(), output(span),
                  span.elements);
  });
}

}  // namespace roundel::detail
