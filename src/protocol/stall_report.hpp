// Both functions take one reply per rank, indexed by rank, and return lines with no final newline.
#pragma once

#include <span>
#include <string>

#include "protocol/messages.hpp"

namespace roundel::detail {

/// Returns "  ranks 0, 2: waiting for allreduce 'a'" for each group of ranks in the same state.
std::string describe_waits(std::span<const StallReply> replies);

/// Returns "1: [allreduce 'a']" for each rank that lacks operations which others have submitted.
std::string describe_missing(std::span<const OpInfo> op_infos, std::span<const StallReply> replies);

}  // namespace roundel::detail
