#include "sparse/table/placement.hpp"

#include "sparse/table/tensors.hpp"
#include "util/number.hpp"

namespace roundel::sparse {

Placement Placement::parse(std::string_view text) {
  for (const Kind kind : {Kind::Auto, Kind::Rows, Kind::Modulo, Kind::Replicated}) {
    if (text == Placement{kind}.text()) return {kind};
  }
  constexpr std::string_view kPrefix = "rank:";
  if (text.starts_with(kPrefix)) {
    if (const auto rank = roundel::detail::parse_number<int>(text.substr(kPrefix.size())))
      return {Kind::Rank, *rank};
  }
  detail::refuse("'{}' is not a placement: use auto, rows, modulo, rank:R or replicated", text);
}

std::string Placement::text() const {
  switch (kind) {
    case Kind::Rows: return "rows";
    case Kind::Modulo: return "modulo";
    case Kind::Rank: return fmt::format("rank:{}", rank);
    case Kind::Replicated: return "replicated";
    default: return "auto";
  }
}

namespace detail {

Owners::Owners(const TableOptions& options, int rank, int size)
    : kind_(options.placement.kind),
      rank_(rank),
      size_(size),
      home_(kind_ == Placement::Kind::Rank ? options.placement.rank : rank),
      rows_(options.rows.value_or(-1)) {}

std::int64_t Owners::local_rows() const {
  if (home_ != rank_ || rows_ <= first_id()) return 0;
  return (rows_ - first_id() - 1) / stride() + 1;
}

}  // namespace detail
}  // namespace roundel::sparse
