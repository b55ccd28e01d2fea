#pragma once

#include <optional>
#include <vector>

#include "sparse/lookup/context_state.hpp"
#include "sparse/lookup/lookup_server.hpp"
#include "sparse/lookup/pooling.hpp"

namespace roundel::sparse::detail {

struct LookupState {
  /// What this rank asks of one table.
  struct TableRequest {
    TablePtr table;
    bool counts_keys = false;
    std::optional<Routes> routes{};
    /// One row for each key. They are kept after finish() only to compute the weights' gradients.
    FetchedRows rows{};
  };
  struct Output {
    std::size_t request;
    Bags bags;
  };

  ContextPtr context;
  std::vector<TableRequest> requests{};
  std::vector<Output> outputs{};
  std::uint64_t serial = 0;
  /// Set until finish().
  std::optional<LookupServer> server{};
  /// What `rows` point into.
  Tensor received{};
};

}  // namespace roundel::sparse::detail
