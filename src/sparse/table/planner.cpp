#include "sparse/table/planner.hpp"

#include "sparse/table/placement.hpp"
#include "sparse/table/table_options.hpp"
#include "sparse/table/tensors.hpp"
#include "util/byte_count.hpp"

namespace roundel::sparse::detail {
namespace {

using roundel::detail::format_byte_count;

// The planner sees no data, so it assumes these.
constexpr double kDistinctIdsPerStep = 4096;
constexpr double kDynamicRows = 1 << 20;
/// Larger tables are split evenly regardless of earlier tables, which may since have been deleted.
constexpr std::int64_t kMostValuesKeptWhole = 1 << 18;
/// One byte sent in every step counts as much toward a rank's load as this many stored bytes.
constexpr double kTrafficWeight = 16;

}  // namespace

void Planner::add(const TableOptions& options) {
  const int size = static_cast<int>(loads_.size());
  const std::int64_t capacity = options.retention.capacity;
  const double dynamic_rows = capacity > 0 ? static_cast<double>(capacity) : kDynamicRows;
  const double rows = options.rows ? static_cast<double>(*options.rows) : dynamic_rows;
  const auto row_bytes = static_cast<double>(options.width * sizeof(float));
  double stored_bytes = 0;
  for (const RowArray& part : parts_of(options))
    stored_bytes += static_cast<double>(part.row_bytes());

  TableOptions as_static = options;
  as_static.rows = options.rows.value_or(static_cast<std::int64_t>(rows));
  const double asked = std::min(rows, kDistinctIdsPerStep) * row_bytes;
  for (int rank = 0; rank < size; ++rank) {
    const Owners owners(as_static, rank, size);
    const auto own = static_cast<double>(owners.local_rows());
    const double share = own / std::max(rows, 1.0);
    loads_[rank].memory += own * stored_bytes;
    // A rank receives its rows' gradients from all other ranks, and the rows that it does not own.
    loads_[rank].traffic += asked * (share * (size - 1) + 1 - share);
  }
}

double Planner::cost() const {
  Load most;
  for (const Load& load : loads_) {
    most = {std::max(most.memory, load.memory), std::max(most.traffic, load.traffic)};
  }
  return most.memory + kTrafficWeight * most.traffic;
}

Placement Planner::choose(TableOptions options) const {
  if (options.rows && options.placement.kind == Placement::Kind::Modulo)
    return {Placement::Kind::Rows};
  if (options.placement.kind != Placement::Kind::Auto) return options.placement;
  Placement best{Placement::Kind::Rows};
  if (!options.rows || *options.rows * options.width > kMostValuesKeptWhole) return best;

  const auto idlest = std::min_element(loads_.begin(), loads_.end(), [](Load left, Load right) {
    return left.memory + kTrafficWeight * left.traffic <
           right.memory + kTrafficWeight * right.traffic;
  });
  const Placement whole{Placement::Kind::Rank, static_cast<int>(idlest - loads_.begin())};
  double lowest = std::numeric_limits<double>::infinity();
  for (const Placement& candidate : {best, whole, Placement{Placement::Kind::Replicated}}) {
    Planner trial = *this;
    options.placement = candidate;
    trial.add(options);
    if (trial.cost() < lowest) std::tie(best, lowest) = std::pair(candidate, trial.cost());
  }
  return best;
}

std::string Planner::describe(const std::vector<TableOptions>& tables, int size) {
  Planner planner(size);
  std::string text;
  for (const TableOptions& table : tables) {
    planner.add(table);
    text += fmt::format("{}: {}, {}\n", table.name, describe_shape(table.rows, table.width),
                        table.placement.text());
  }
  for (int rank = 0; const Load& load : planner.loads_) {
    text += fmt::format("rank {}: holds about {}, and receives about {} a step\n", rank++,
                        format_byte_count(static_cast<std::size_t>(load.memory)),
                        format_byte_count(static_cast<std::size_t>(load.traffic)));
  }
  return text;
}

}  // namespace roundel::sparse::detail
