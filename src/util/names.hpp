#pragma once

#include <string_view>

namespace roundel::detail {

/// An operation of all ranks whose name has this prefix also waits for ranks that have joined, and
/// they may submit it. They still hold their shards of the tables.
constexpr std::string_view kServedPrefix = "roundel.sparse.";

}  // namespace roundel::detail
