#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/messages.hpp"

namespace roundel::detail {

/// The name under which the n-th unnamed operation is negotiated. No user's name can equal it.
std::string serial_name(std::uint64_t serial);

/// Gives "allreduce 'loss'" or "unnamed barrier #3".
std::string describe_operation(Collective collective, std::string_view name);

/// Gives "rank 2" or "ranks 0-3, 7".
std::string describe_ranks(std::vector<int> ranks);

/// Names the operation, each field that differs, and which ranks gave which value.
std::string describe_mismatch(std::string_view name, const std::vector<Faction>& factions);

}  // namespace roundel::detail
