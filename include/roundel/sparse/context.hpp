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
  /// Multiplies the gradient. NaN leaves that to the other ranks.
  double scale = 1;
  /// Whether the gradient is dropped instead, and the step not counted.
  bool skipped = false;
};

/// How a rank that has joined reaches its external shards.
struct Shards {
  std::function<Tensor(const Table&, const Tensor& positions)> read{};
  /// The gradient becomes `carry * gradient + more`.
  std::function<void(const Table&, const Rows& more, double carry)> add_gradient{};
  std::function<double(const Table&)> squared_norm{};
  std::function<void(const Step&)> step{};
};

/// One rank's tables. All ranks must create the same ones in the same order, and make the calls
/// that communicate in the same order; otherwise all get an error.
class ROUNDEL_API Context {
 public:
  /// An engine can serve only one. Programs get theirs from context().
  explicit Context(const Engine& engine);

  /// Does not communicate. An automatic placement allows for the tables that were created before.
  [[nodiscard]] Table create(TableOptions options) const;
  [[nodiscard]] Table find(std::uint64_t id) const;
  [[nodiscard]] bool has_had_tables() const;
  /// Lines of text that say where the tables lie, and what that costs each rank.
  [[nodiscard]] std::string plan(const std::vector<Table>& tables) const;

  /// Sends the ids to their owners. Bad input on one rank throws on all, and changes nothing.
  [[nodiscard]] Lookup lookup(const std::vector<Feature>& features,
                              Compression rows_travel_as = Compression::None) const;
  /// For each table, the sum of the squares of its whole gradient. `external` has this rank's share
  /// of that for each external table among them.
  [[nodiscard]] std::vector<double> squared_norms(const std::vector<Table>& tables,
                                                  const std::vector<double>& external = {}) const;
  /// Applies and drops the gradients that the tables have kept, and evicts. For an external table
  /// it only counts the step, and has ranks that have joined take it.
  void step(const std::vector<Step>& steps) const;
  /// The whole table, sorted by key. An external one needs its `shard`.
  [[nodiscard]] Rows gather(const Table& table, const Tensor& shard = {}) const;
  /// Call it after Engine::join(), before waiting for that. It plays this rank's part in the
  /// others' lookups and steps, until all have called it.
  void serve(const Shards& shards = {}) const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::ContextState> state_;
};

/// The context of the running engine.
ROUNDEL_API Context context();

/// This thread calls `check` now and then while it waits in a Context, and `check` may throw.
ROUNDEL_API void set_interrupt_check(void (*check)());

}  // namespace roundel::sparse
