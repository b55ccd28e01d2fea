// Both take one answer from each rank, by rank, and give lines without a final line break.
#pragma once

#include <span>
#include <string>

#include "protocol/messages.hpp"

namespace roundel::detail {

/// Returns "  ranks 0, 2: waiting for allreduce 'a'" for each group of ranks in the same state.
std::string describe_waits(std::span<const StallReply> replies);

/// Returns "1: [allreduce 'a']" for each rank that has yet to submit subjects that others have.
std::string describe_missing(std::span<const OpInfo> op_infos, std::span<const StallReply> replies);

}  // namespace roundel::detail
