#pragma once

#include "sparse/lookup/command_exchange.hpp"

namespace roundel::sparse::detail {

/// How a table's rows travel.
struct WireFormat {
  /// Rows of 16 bits travel as they are stored, unless the lookup compresses.
  WireFormat(const TableState& table, bool is_compressed)
      : is_narrow(table.is_narrow() && !is_compressed),
        floats(is_narrow ? (table.width() + 1) / 2 : table.width()) {}

  bool is_narrow;
  /// The size of a row.
  std::size_t floats;
};

/// The owner's side of a lookup.
class LookupServer {
 public:
  /// Counts and inserts the keys of dynamic tables.
  explicit LookupServer(Inbox inbox);

  [[nodiscard]] const Inbox& inbox() const { return inbox_; }
  [[nodiscard]] bool compresses() const { return inbox_.lead().header().detail != 0; }
  /// For each external table, the positions that any rank has asked for.
  [[nodiscard]] std::vector<Tensor> wanted() const;
  /// Takes the rows at those positions, which must outlive this.
  void take_external_rows(const std::vector<Tensor>& rows);
  /// Returns the row in its storage dtype. The pointer is valid until a table changes.
  [[nodiscard]] const void* row(std::size_t table, std::int64_t key) const;

  /// Sends each rank its rows, table by table, and returns the `expected` floats that come back.
  /// This rank's own are left out unless `to_self`.
  [[nodiscard]] Tensor exchange_rows(const Engine& engine, std::size_t expected,
                                     bool to_self) const;

 private:
  struct ExternalRows {
    std::vector<std::int64_t> positions;
    boost::unordered_flat_map<std::int64_t, std::size_t> index_of_key;
    const float* rows = nullptr;
  };

  void count_sightings(std::size_t table) const;
  /// The keys whose rows `rank` needs. Replicas receive all keys in order to count them, but each
  /// reads rows locally.
  [[nodiscard]] std::span<const std::int64_t> asked_by(int rank, std::size_t table) const;

  Inbox inbox_;
  std::vector<ExternalRows> externals_;
};

}  // namespace roundel::sparse::detail
