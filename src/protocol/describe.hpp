#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "protocol/messages.hpp"

namespace roundel::detail {

/// Returns "allreduce 'loss'", "unnamed barrier #3" or "allgather 'ids' among ranks 0, 2".
std::string describe_operation(Collective collective, std::string_view key);

/// Returns "rank 2" or "ranks 0-3, 7".
std::string describe_ranks(std::vector<int> ranks);

/// Names the operation, each field that differs, and which ranks gave which value.
std::string describe_mismatch(std::string_view key,
                              const std::vector<MismatchGroup>& mismatch_groups);

}  // namespace roundel::detail
