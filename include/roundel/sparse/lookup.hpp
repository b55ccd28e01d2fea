#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "roundel/sparse/table.hpp"

namespace roundel::sparse {

namespace detail {
struct LookupState;
struct BackwardState;
}  // namespace detail

/// Mean divides by the sum of the weights, and SqrtN by the root of the sum of their squares.
enum class Pooling : std::uint8_t { None, Sum, Mean, SqrtN };

/// One input of a lookup. Several may share a table.
struct Feature {
  Table table;
  /// int32 or int64, of any shape. Without pooling, the output has that shape and then the width.
  Tensor ids;
  Pooling pooling = Pooling::None;
  /// With pooling: where each bag starts among the ids, and then where the last one ends.
  Tensor offsets{};
  /// With pooling: float32, one for each id.
  std::optional<Tensor> weights{};
  /// If no feature of a dynamic table trains, no key is counted or inserted.
  bool training = true;
};

/// What a backward pass does for one table.
struct GradientOptions {
  bool wanted = true;
  /// Multiplies the sum over the ranks.
  double scale = 1;
  /// Whether the table keeps the gradient for its next step. An external table cannot.
  bool kept = true;
  /// Multiplies the gradient kept from earlier passes. NaN means to use the other ranks' value.
  double carry = 1;
};

/// Gradients on the way to their owners.
class ROUNDEL_API Backward {
 public:
  /// @return For each feature, the gradient of its weights; empty for a feature without weights.
  [[nodiscard]] const std::vector<Tensor>& weight_gradients() const noexcept;

  /// Waits for the gradients. Call it once.
  /// @return Each table's gradient, with one row for each key, unless it is kept or not wanted.
  /// @throws Error InvalidArgument if it is called again.
  std::vector<std::optional<Rows>> finish() const;  // NOLINT(modernize-use-nodiscard)
  /// @return After finish(), for each table: whether any rank had a gradient for it.
  [[nodiscard]] const std::vector<bool>& reached() const noexcept;

 private:
  friend struct detail::Access;
  explicit Backward(std::shared_ptr<detail::BackwardState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::BackwardState> state_;
};

/// A lookup whose ids have reached their owners.
class ROUNDEL_API Lookup {
 public:
  /// @return The features' tables, each once, in the order of the features.
  [[nodiscard]] std::vector<Table> tables() const;

  /// @return For each external table, the distinct positions in this rank's shard that any rank has
  ///   asked for.
  /// @throws Error InvalidArgument after finish().
  [[nodiscard]] std::vector<Tensor> wanted() const;

  /// Exchanges the rows, and pools them. Call it once.
  /// @param external_rows For each external table, the rows at the positions that wanted() gave.
  /// @return Each feature's output.
  /// @throws Error InvalidArgument if it is called again, or if a table's rows are missing.
  [[nodiscard]] std::vector<Tensor> finish(const std::vector<Tensor>& external_rows = {}) const;

  /// Starts sending the gradients to the rows' owners.
  /// @param gradients The gradient of each feature's output. Some may be absent.
  /// @param options One entry for each of tables(), or none for the defaults.
  /// @return The exchange in progress; call its finish().
  /// @throws Error InvalidArgument before finish(), or if a list has the wrong length.
  [[nodiscard]] Backward backward(const std::vector<std::optional<Tensor>>& gradients,
                                  const std::vector<GradientOptions>& options = {}) const;

 private:
  friend struct detail::Access;
  explicit Lookup(std::shared_ptr<detail::LookupState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::LookupState> state_;
};

}  // namespace roundel::sparse
