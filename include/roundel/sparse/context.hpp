#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "roundel/engine.hpp"
#include "roundel/sparse/lookup.hpp"

namespace roundel::sparse {

namespace detail {
struct ContextState;
}

struct Step {
  Table table;
  double rate = 0;
  /// Multiplies the gradient. NaN means to use the other ranks' value.
  double scale = 1;
  /// Whether the gradient is dropped instead, and the step not counted.
  bool skipped = false;
};

/// The callbacks through which a rank that has joined accesses its external shards.
struct Shards {
  std::function<Tensor(const Table&, const Tensor& positions)> read{};
  /// The gradient becomes `carry * gradient + more`.
  std::function<void(const Table&, const Rows& more, double carry)> add_gradient{};
  std::function<double(const Table&)> squared_norm{};
  std::function<void(const Step&)> step{};
};

struct GatherOptions {
  /// Float32, Float16, or Int8 with a scale for each row.
  DType dtype = DType::Float32;
  /// If given, the other ranks get no rows.
  std::optional<int> root{};
};

/// A table's rows in the order of their keys.
struct WholeTable {
  Tensor values{};
  /// Only of a dynamic table.
  std::optional<Tensor> keys{};
  /// Only with Int8. A row is its values times its scale.
  std::optional<Tensor> scales{};
};

/// One rank's tables. All ranks must create the same ones in the same order, and make the calls
/// that communicate in the same order; otherwise all get an error.
class ROUNDEL_API Context {
 public:
  /// An engine can have only one context. Programs get theirs from context().
  /// @param engine The engine through which the tables communicate.
  explicit Context(const Engine& engine);

  /// Creates a table, without communicating. An automatic placement takes the earlier tables into
  /// account.
  /// @param options The table's name, shape, placement and optimizer.
  /// @return The new table.
  /// @throws Error InvalidArgument if `options` describe no valid table.
  [[nodiscard]] Table create(TableOptions options) const;

  /// @return The table whose Table::id() is `id`.
  /// @throws Error If there is none.
  [[nodiscard]] Table find(std::uint64_t id) const;
  /// @return Whether create() has ever made a table in this context.
  [[nodiscard]] bool has_had_tables() const;
  /// @return Lines of text that say where `tables` are placed, and what that costs each rank.
  [[nodiscard]] std::string plan(const std::vector<Table>& tables) const;

  /// Sends the ids to the ranks that own them. Lookup::finish() then fetches the rows.
  /// @param features The ids, and how to pool their rows.
  /// @param rows_travel_as The compression of the rows in transit.
  /// @return The lookup in progress.
  /// @throws Error On all ranks, if any rank's input is bad. Nothing has changed then.
  [[nodiscard]] Lookup lookup(const std::vector<Feature>& features,
                              Compression rows_travel_as = Compression::None) const;

  /// @param tables The tables whose gradients to measure.
  /// @param external For each external table among them, the sum of squares of this rank's shard of
  ///   the gradient.
  /// @return For each table, the sum of the squares of its gradient on all ranks.
  /// @throws Error InvalidArgument if `external` has the wrong length, or Mismatch if the ranks
  ///   name different tables.
  [[nodiscard]] std::vector<double> squared_norms(const std::vector<Table>& tables,
                                                  const std::vector<double>& external = {}) const;

  /// Applies and drops the gradients that the tables have kept, and evicts keys. For an external
  /// table it only counts the step, and makes ranks that have joined take it.
  /// @param steps Each table with its learning rate and scale, on which the ranks must agree.
  /// @throws Error InvalidArgument for a bad rate or a table that has no optimizer, or Mismatch if
  ///   the ranks disagree.
  void step(const std::vector<Step>& steps) const;

  /// @param table The table to collect from all ranks.
  /// @param shard This rank's rows, if the table is external.
  /// @return The whole table, sorted by key.
  /// @throws Error Mismatch if the ranks name different tables.
  [[nodiscard]] Rows gather(const Table& table, const Tensor& shard = {}) const;
  /// Like gather(), in a form for serving. It needs only a few MiB beside the result.
  /// @param table The table to collect from all ranks.
  /// @param options The form of the result.
  /// @param shard This rank's rows, if the table is external.
  /// @return The whole table, or no rows on a rank that is not the root.
  /// @throws Error InvalidArgument if a value is too large for the dtype, or not finite.
  [[nodiscard]] WholeTable gather_as(const Table& table, const GatherOptions& options,
                                     const Tensor& shard = {}) const;

  /// Takes part in the other ranks' lookups and steps until all ranks have called it. Call it after
  /// Engine::join(), and before waiting for that operation.
  /// @param shards Needed only for external tables.
  /// @throws Error InvalidArgument if an external table's callback is missing.
  void serve(const Shards& shards = {}) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::ContextState> state_;
};

/// @return The context of the running engine.
/// @throws Error NotInitialized before init() and after shutdown().
ROUNDEL_API Context context();

/// Makes this thread's waits in a Context interruptible.
/// @param check Called periodically during a wait, which it ends by throwing. Null removes it.
ROUNDEL_API void set_interrupt_check(void (*check)());

}  // namespace roundel::sparse
