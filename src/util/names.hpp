#pragma once

#include <string_view>

namespace roundel::detail {

/// An operation of all ranks whose name begins so waits for ranks that have joined too, and they
/// may submit it. They still hold their shards of tables.
constexpr std::string_view kServedPrefix = "roundel.sparse.";

}  // namespace roundel::detail
