#pragma once

#include <string_view>

namespace roundel::detail {

/// An operation of all ranks whose name has this prefix also waits for ranks that have joined, and
/// they may submit it. That is because they still hold their shards of the sparse tables.
constexpr std::string_view kServedPrefix = "roundel.sparse.";

/// An allgather whose name has this prefix carries a torch.distributed send or receive. It waits
/// for a rank that has joined, and its outputs may have more rows than arrive. If it has no
/// outputs, it is a receive that may never be needed, so it counts as stalled only while a thread
/// waits for it.
constexpr std::string_view kMessagePrefix = "roundel.message ";

}  // namespace roundel::detail
