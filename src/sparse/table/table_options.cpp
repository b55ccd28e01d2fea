#include "sparse/table/table_options.hpp"

#include <array>
#include <cmath>

#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {
namespace {

constexpr std::int64_t kMostValues = std::int64_t{1} << 56;
constexpr std::array kOptimizers{"no optimizer", "SGD", "Adagrad", "RowwiseAdagrad", "Adam"};

bool is_within(double value, double lowest, double limit = HUGE_VAL) {
  return value >= lowest && value < limit;
}

const char* problem_with(const Optimizer& optimizer) {
  if (optimizer.kind > Optimizer::Kind::Adam) return "the optimizer is of no known kind";
  if (!is_within(optimizer.epsilon, 0) || !is_within(optimizer.initial_accumulator, 0)) {
    return "the optimizer's epsilon and initial accumulator must not be negative";
  }
  if (!is_within(optimizer.beta1, 0, 1) || !is_within(optimizer.beta2, 0, 1)) {
    return "the optimizer's betas must be at least 0, and below 1";
  }
  return nullptr;
}

const char* problem_with(const TableOptions& options) {
  const Retention& kept = options.retention;
  if (options.rows && (*options.rows < 0 || *options.rows > kMostValues / options.width)) {
    return "the number of rows is negative, or too large for any memory";
  }
  if (kept.admit_after < 1) return "admit_after must be at least 1";
  if (kept.capacity < 0 || kept.expire_after < 0) {
    return "capacity and expire_after must not be negative";
  }
  if (options.rows && (kept.admit_after > 1 || kept.capacity > 0 || kept.expire_after > 0)) {
    return "admission, capacity and expiry are for dynamic tables";
  }
  if (options.external && (!options.rows || options.optimizer.kind != Optimizer::Kind::None)) {
    return "only a static table without an optimizer can be external";
  }
  if (!std::isfinite(options.initializer.center) || !is_within(options.initializer.spread, 0)) {
    return "the initializer must be finite, and its spread not negative";
  }
  return problem_with(options.optimizer);
}

}  // namespace

std::vector<Part> parts_of(const TableOptions& options) {
  const auto width = static_cast<std::size_t>(options.width);
  const auto initial = static_cast<float>(options.optimizer.initial_accumulator);
  const Part weight{kWeight, width};
  switch (options.optimizer.kind) {
    case Optimizer::Kind::Adagrad: return {weight, {"accumulator", width, initial}};
    case Optimizer::Kind::RowwiseAdagrad: return {weight, {"row_accumulator", 1, initial}};
    case Optimizer::Kind::Adam: return {weight, {"first_moment", width}, {"second_moment", width}};
    default: return {weight};
  }
}

void check(const TableOptions& options, int size) {
  if (options.width < 1 || options.width > kMostColumns) {
    refuse("table '{}': the width must be from 1 to {}, not {}", options.name, kMostColumns,
           options.width);
  }
  if (options.placement.rank < 0 || options.placement.rank >= size) {
    refuse("table '{}': rank {} is not among ranks 0 to {}", options.name, options.placement.rank,
           size - 1);
  }
  if (const char* problem = problem_with(options)) refuse("table '{}': {}", options.name, problem);
}

std::string describe_shape(std::optional<std::int64_t> rows, std::int64_t width) {
  return fmt::format("{} x {}", rows ? std::to_string(*rows) : "dynamic", width);
}

std::string describe(const TableOptions& options) {
  const auto& [admit_after, capacity, eviction, expire_after] = options.retention;
  const auto& [kind, epsilon, initial, beta1, beta2] = options.optimizer;
  const Initializer& start = options.initializer;
  std::string text =
      fmt::format("'{}' ({}, {}, seed {}, initializer {} {} {}, ", options.name,
                  describe_shape(options.rows, options.width), options.placement.text(),
                  options.seed, static_cast<int>(start.kind), start.center, start.spread);
  if (!options.rows) {
    text += fmt::format("retention {} {} {} {}, ", admit_after, capacity,
                        static_cast<int>(eviction), expire_after);
  }
  if (options.padding) text += fmt::format("padding {}, ", *options.padding);
  if (options.external) return text + "external)";
  return text + fmt::format("{} {} {} {} {})", kOptimizers.at(static_cast<int>(kind)), epsilon,
                            initial, beta1, beta2);
}

}  // namespace roundel::sparse::detail
