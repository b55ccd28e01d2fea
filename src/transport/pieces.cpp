#include "transport/pieces.hpp"

#include <cstring>

namespace roundel::detail {

void Pieces::read(Range range, std::byte* to) const {
  for_each(range, [&](const Span& span) {
    std::memcpy(to + (span.position - range.begin) * element_size_, input(span),
                span.elements * element_size_);
  });
}

void Pieces::write(Range range, const std::byte* from) const {
  for_each(range, [&](const Span& span) {
    if (tensors_[span.tensor].output == nullptr) return;
    std::memcpy(output(span), from + (span.position - range.begin) * element_size_,
                span.elements * element_size_);
  });
}

}  // namespace roundel::detail
