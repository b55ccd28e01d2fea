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

/// An array of the caller's with the shape of an external shard. It is moved in pieces.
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

/// What is the same on all ranks. A checkpoint holds rank 0's.
struct DenseState {
  std::map<std::string, Tensor> tensors{};
  std::string text{};
};

/// All ranks call it, with a folder that all can reach. An earlier checkpoint there stays whole
/// until the new one is. A failure on one rank throws on all.
ROUNDEL_API void save(const Context& context, const std::filesystem::path& folder,
                      const std::vector<SavedTable>& tables, const DenseState& dense = {});

/// A checkpoint whose files have been verified.
class ROUNDEL_API Checkpoint {
 public:
  /// All ranks call it. It throws on all, naming the file, unless the checkpoint is whole.
  Checkpoint(const Context& context, const std::filesystem::path& folder);

  [[nodiscard]] DenseState dense() const;
  /// The optimizer's arrays that were saved with this table.
  [[nodiscard]] std::vector<std::string> state_names(const std::string& table) const;
  /// All ranks call it. It throws before anything changes if a table does not fit. An optimizer
  /// whose state is not in the checkpoint starts afresh, unless `needs_state`.
  void load(const std::vector<SavedTable>& tables, bool needs_state = true) const;

 private:
  std::shared_ptr<detail::CheckpointState> state_;
};

/// Writes a table's "weight", and a dynamic table's sorted "keys", as one safetensors file. It
/// needs no engine.
ROUNDEL_API void export_table(const std::filesystem::path& folder, const std::string& table,
                              const std::filesystem::path& file);

}  // namespace roundel::sparse
