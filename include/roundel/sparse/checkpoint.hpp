#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "roundel/sparse/context.hpp"

namespace roundel::sparse {

namespace detail {
struct CheckpointState;
}

/// An array that the caller owns, with the shape of an external shard. It is read and written in
/// pieces.
struct ExternalArray {
  std::function<Tensor(const Tensor& positions)> read{};
  std::function<void(const Rows& at_positions)> write{};
};

/// A table, and the name that it has in a checkpoint.
struct SavedTable {
  std::string name;
  Table table;
  /// For an external table: "weight", and any arrays of its optimizer's.
  std::map<std::string, ExternalArray> arrays{};
};

/// State that is the same on all ranks. A checkpoint holds rank 0's copy.
struct DenseState {
  std::map<std::string, Tensor> tensors{};
  std::string text{};
};

/// Writes a checkpoint. All ranks call it.
/// @param context The context of the tables.
/// @param folder A folder that all ranks can reach. An earlier checkpoint there stays intact until
///   the new one is complete.
/// @param tables The tables, with their names in the checkpoint.
/// @param dense Other state to store with them.
/// @throws Error On all ranks, if any rank fails.
ROUNDEL_API void save(const Context& context, const std::filesystem::path& folder,
                      const std::vector<SavedTable>& tables, const DenseState& dense = {});

/// A checkpoint whose files have been verified.
class ROUNDEL_API Checkpoint {
 public:
  /// Opens and verifies the checkpoint in `folder`. All ranks call it.
  /// @param context The context whose tables will load from it.
  /// @param folder A folder that save() has written.
  /// @throws Error On all ranks, naming the file, if one is missing or damaged.
  Checkpoint(const Context& context, const std::filesystem::path& folder);

  /// @return The dense state that save() was given.
  [[nodiscard]] DenseState dense() const;

  /// @return The names of its tables.
  [[nodiscard]] std::vector<std::string> table_names() const;

  /// Selects which of a model's tables to load. The model may have extra tables or lack some, but
  /// not both, since that suggests a renamed table.
  /// @param names The names of the model's tables.
  /// @return Those of them that the checkpoint has.
  /// @throws Error If it has none of them, or if each side has a table that the other lacks.
  [[nodiscard]] std::vector<std::string> match(const std::vector<std::string>& names) const;

  /// @param table A table's name in the checkpoint.
  /// @return The names of the optimizer's arrays that were saved with it.
  /// @throws Error If the checkpoint has no such table.
  [[nodiscard]] std::vector<std::string> state_names(const std::string& table) const;

  /// Loads tables. All ranks call it.
  /// @param tables The tables to fill, with their names in the checkpoint.
  /// @param needs_state If false, an optimizer whose state is not in the checkpoint starts afresh.
  /// @throws Error Before anything changes, if a table does not fit what was saved.
  void load(const std::vector<SavedTable>& tables, bool needs_state = true) const;

 private:
  std::shared_ptr<detail::CheckpointState> state_;
};

/// Writes a table's "weight", and a dynamic table's sorted "keys", as one safetensors file. It
/// needs no engine.
/// @param folder The checkpoint.
/// @param table The table's name in it.
/// @param file The file to write.
/// @throws Error If the checkpoint is damaged or lacks the table, or the file cannot be written.
ROUNDEL_API void export_table(const std::filesystem::path& folder, const std::string& table,
                              const std::filesystem::path& file);

/// Writes the rows that have changed or come since an earlier export, and the keys that have gone.
/// @param folder The checkpoint.
/// @param table The table's name in it.
/// @param file The file to write.
/// @param since An export of the table, and then any deltas that have not been applied to it.
/// @throws Error As export_table() and apply_deltas() do.
ROUNDEL_API void export_delta(const std::filesystem::path& folder, const std::string& table,
                              const std::filesystem::path& file,
                              const std::vector<std::filesystem::path>& since);

/// Replaces an export, in one step, with the full export that its last delta stands for.
/// @param file The export.
/// @param deltas Its deltas, oldest first.
/// @throws Error If one is missing, repeated, out of order or damaged. The file then stays as it
/// is.
ROUNDEL_API void apply_deltas(const std::filesystem::path& file,
                              const std::vector<std::filesystem::path>& deltas);

}  // namespace roundel::sparse
