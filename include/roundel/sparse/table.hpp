#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/export.h"
#include "roundel/tensor.hpp"

namespace roundel::sparse {

namespace detail {
class TableState;
struct Access;
}  // namespace detail

struct ROUNDEL_API Placement {
  /// Rows and Modulo both put key k on rank k mod N, but Rows first hashes a dynamic table's keys.
  enum class Kind : std::uint8_t { Auto, Rows, Rank, Replicated, Modulo };

  Kind kind = Kind::Auto;
  /// For Kind::Rank.
  int rank = 0;

  /// @param text "auto", "rows", "modulo", "rank:R" or "replicated".
  /// @return The placement that it names.
  /// @throws Error InvalidArgument for any other text.
  static Placement parse(std::string_view text);
  /// @return The text that parse() reads.
  [[nodiscard]] std::string text() const;
  bool operator==(const Placement&) const = default;
};

/// A new row is `center + spread * x`. A uniform x lies between -1 and 1, and a truncated one
/// between -2 and 2.
struct Initializer {
  enum class Kind : std::uint8_t { Normal, TruncatedNormal, Uniform };

  Kind kind = Kind::Normal;
  double center = 0;
  double spread = 1;
};

/// A step changes only the rows that have a gradient, and their state. Each step gives the rate.
struct Optimizer {
  enum class Kind : std::uint8_t {
    None,
    Sgd,
    Adagrad,
    RowwiseAdagrad,
    Adam,
    Ftrl,
    Momentum,
    Nesterov,
    Adamax,
    Adadelta
  };

  Kind kind = Kind::None;
  /// Added to the root in the denominator.
  double epsilon = 1e-8;
  double initial_accumulator = 0;
  /// Also the momentum of Momentum and Nesterov.
  double beta1 = 0.9;
  /// Also Adadelta's rho.
  double beta2 = 0.999;
  /// Makes Adam AdamW: a step first multiplies the row by `1 - rate * weight_decay`.
  double weight_decay = 0;
  /// This and the next three are Ftrl's, with the meanings that they have in Keras.
  double l1 = 0;
  double l2 = 0;
  double l2_shrinkage = 0;
  double beta = 0;

  bool operator==(const Optimizer&) const = default;
};

/// Which keys of a dynamic table have a row. Zero turns a limit off.
struct Retention {
  enum class Eviction : std::uint8_t { LeastRecent, LeastFrequent };

  /// A key gets a row once it has occurred this many times, counting all ranks' lookups.
  std::int64_t admit_after = 1;
  /// The most rows on all ranks together. A step that ends above it evicts down to 15/16 of it.
  std::int64_t capacity = 0;
  Eviction eviction = Eviction::LeastRecent;
  /// A key is removed once it has not been seen for this many whole steps.
  std::int64_t expire_after = 0;
};

struct TableOptions {
  /// Without one, tables are called "table", "table_1", and so on.
  std::string name{};
  /// Ids are below this. Without it the table is dynamic, and takes any key.
  std::optional<std::int64_t> rows{};
  std::int64_t width = 0;
  Placement placement{};
  std::uint64_t seed = 0;
  Initializer initializer{};
  Optimizer optimizer{};
  Retention retention{};
  /// The padding id. Its row is zeros, and pooling ignores it.
  std::optional<std::int64_t> padding{};
  /// Whether the caller keeps this rank's rows, in the order of their ids, and updates them. Only
  /// a static table without an optimizer can be external.
  bool external = false;
  /// How the rows are stored: Float32, or unless the table is external, BFloat16 or Float16. Steps
  /// then round stochastically. Gradients, the optimizer's state and all results stay float32.
  DType dtype = DType::Float32;
};

/// Keys (int64), and a row (float32) for each. For an external table, a gradient's keys are
/// positions in this rank's shard.
struct Rows {
  Tensor keys;
  Tensor values;
};

/// @param text Any bytes, such as a word in UTF-8.
/// @return Its key for a dynamic table: SipHash-2-4 with a key of zeros, modulo 2^63 - 1.
ROUNDEL_API std::int64_t key_of(std::string_view text);

/// A handle to this rank's shard of a table. Nothing here communicates.
class ROUNDEL_API Table {
 public:
  /// @return The options, with the name and the placement that were chosen.
  [[nodiscard]] const TableOptions& options() const noexcept;
  /// @return A number that identifies the table, and is the same on all ranks.
  [[nodiscard]] std::uint64_t id() const noexcept;
  /// @return How many optimizer steps the table has taken.
  [[nodiscard]] std::int64_t steps() const;
  /// @return How many rows this rank holds.
  [[nodiscard]] std::int64_t local_size() const;

  /// @return The first id in this rank's shard of a static table.
  [[nodiscard]] std::int64_t first_id() const noexcept;
  /// @return The step between ids in that shard: position p holds `first_id() + p * id_stride()`.
  [[nodiscard]] std::int64_t id_stride() const noexcept;
  /// @return The names of the optimizer's arrays.
  [[nodiscard]] std::vector<std::string> state_names() const;

  /// Writes an external table's initial rows.
  /// @param shard local_size() rows of float32, in host memory.
  /// @throws Error InvalidArgument if `shard` has another size, dtype or device.
  void initialize(const Tensor& shard) const;
  /// Gives `optimizer`, with fresh state, to a table that has none.
  /// @throws Error InvalidArgument if the table has a different optimizer already.
  void set_optimizer(const Optimizer& optimizer) const;
  /// @param array "weight", or one of state_names().
  /// @return A copy of this rank's shard of it, sorted by key.
  /// @throws Error InvalidArgument if the table is external, or has no such array.
  [[nodiscard]] Rows local_rows(const std::string& array = "weight") const;
  /// @param time In seconds since 1970.
  /// @return Those of local_rows() that were assigned, loaded or trained on at `time` or later.
  /// @throws Error InvalidArgument unless the table is dynamic.
  [[nodiscard]] Rows local_rows_since(double time) const;
  /// @param keys Keys that this rank owns.
  /// @param training Whether a dynamic table counts and inserts them, as a lookup does.
  /// @return A row for each, with zeros for a key that has none.
  /// @throws Error InvalidArgument if the table is external, or a key is another rank's.
  [[nodiscard]] Tensor read(const Tensor& keys, bool training) const;
  /// @param name "weight", one of state_names(), or "steps" for steps() as a scalar.
  /// @return That array itself, for reading and writing between steps. It keeps the table alive.
  /// @throws Error InvalidArgument if the table is external or dynamic, or has no such array.
  [[nodiscard]] Tensor local_array(const std::string& name) const;

  /// Sets the rows of those keys in `rows` that this rank owns.
  /// @param array "weight", or one of state_names(). A key without a row gets no state.
  /// @return How many keys were set.
  /// @throws Error InvalidArgument if the table is external, has no such array, or an id is out of
  /// range.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::int64_t assign(const Rows& rows, const std::string& array = "weight") const;
  /// Like assign(), but a dynamic table also drops all other keys.
  /// @throws Error As assign() does.
  void replace(const Rows& rows) const;

  /// Records that this rank has loaded its shard. All ranks must do so equally often, or the
  /// table's next collective fails.
  void count_load() const;
  /// Guards against shards that the caller has filled from one seed. If two ranks have the same
  /// checksum, the table's next collective fails.
  /// @param checksum Of the shard's first values, or 0 for no check.
  void set_fill_checksum(std::uint64_t checksum) const;

  /// Adds `scale * gradient` to the gradient that the next step applies.
  /// @param gradient Keys, and a row of the gradient for each.
  /// @param scale Multiplies those rows.
  /// @throws Error InvalidArgument if the table is external, or an id is out of range.
  void add_gradient(const Rows& gradient, double scale = 1) const;

  bool operator==(const Table&) const = default;

 private:
  friend struct detail::Access;
  explicit Table(std::shared_ptr<detail::TableState> state) : state_(std::move(state)) {}

  std::shared_ptr<detail::TableState> state_;
};

}  // namespace roundel::sparse
