#include "sparse/table/table_options.hpp"

#include <array>
#include <cmath>

#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {
namespace {

constexpr std::int64_t kMostValues = std::int64_t{1} << 56;
constexpr std::array kOptimizers{"no optimizer", "SGD",     "Adagrad",  "RowwiseAdagrad",
                                 "Adam",         "Ftrl",    "Momentum", "Nesterov",
                                 "Adamax",       "Adadelta"};

bool is_within(double value, double lowest, double limit = HUGE_VAL) {
  return value >= lowest && value < limit;
}

const char* problem_with(const Optimizer& optimizer) {
  if (static_cast<std::size_t>(optimizer.kind) >= kOptimizers.size())
    return "the optimizer is of no known kind";
  if (!is_within(optimizer.epsilon, 0) || !is_within(optimizer.initial_accumulator, 0)) {
    return "the optimizer's epsilon and initial accumulator must not be negative";
  }
  if (!is_within(optimizer.beta1, 0, 1) || !is_within(optimizer.beta2, 0, 1)) {
    return "the optimizer's betas, momentum and rho must be at least 0, and below 1";
  }
  for (const double penalty : {optimizer.weight_decay, optimizer.l1, optimizer.l2,
                               optimizer.l2_shrinkage, optimizer.beta}) {
    if (!is_within(penalty, 0)) return "the optimizer's decay and penalties must not be negative";
  }
  if (optimizer.weight_decay != 0 && optimizer.kind != Optimizer::Kind::Adam) {
    return "only Adam takes a weight decay";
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
  if (options.dtype != DType::Float32) {
    if (options.dtype != DType::BFloat16 && options.dtype != DType::Float16) {
      return "rows are stored as float32, bfloat16 or float16";
    }
    if (options.external)
      return "rows of 16 bits need a fused optimizer, which rounds their updates stochastically";
  }
  if (!std::isfinite(options.initializer.center) || !is_within(options.initializer.spread, 0)) {
    return "the initializer must be finite, and its spread not negative";
  }
  return problem_with(options.optimizer);
}

}  // namespace

std::vector<RowArray> parts_of(const TableOptions& options) {
  const auto width = static_cast<std::size_t>(options.width);
  const auto initial = static_cast<float>(options.optimizer.initial_accumulator);
  const RowArray weight{kWeight, width, 0, options.dtype};
  switch (options.optimizer.kind) {
    case Optimizer::Kind::Adagrad: return {weight, {"accumulator", width, initial}};
    case Optimizer::Kind::RowwiseAdagrad: return {weight, {"row_accumulator", 1, initial}};
    case Optimizer::Kind::Adam: return {weight, {"first_moment", width}, {"second_moment", width}};
    case Optimizer::Kind::Ftrl: return {weight, {"accumulator", width, initial}, {"linear", width}};
    case Optimizer::Kind::Momentum:
    case Optimizer::Kind::Nesterov: return {weight, {"momentum", width}};
    case Optimizer::Kind::Adamax: return {weight, {"first_moment", width}, {"norm", width}};
    case Optimizer::Kind::Adadelta:
      return {weight, {"accumulated_grad", width}, {"accumulated_delta_var", width}};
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

std::string describe(const TableOptions& options) {
  const auto& [admit_after, capacity, eviction, expire_after] = options.retention;
  const auto& [kind, epsilon, initial, beta1, beta2, decay, l1, l2, shrinkage, beta] =
      options.optimizer;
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
  if (options.dtype != DType::Float32) text += fmt::format("{}, ", to_string(options.dtype));
  text += fmt::format("{} {} {} {} {}", kOptimizers.at(static_cast<int>(kind)), epsilon, initial,
                      beta1, beta2);
  if (decay != 0) text += fmt::format(" decay {}", decay);
  if (kind == Optimizer::Kind::Ftrl) text += fmt::format(" {} {} {} {}", l1, l2, shrinkage, beta);
  return text + ")";
}

}  // namespace roundel::sparse::detail
