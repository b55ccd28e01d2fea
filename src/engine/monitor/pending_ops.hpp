// Describes this rank's operations in flight for the StallInspector on rank 0.
#pragma once

#include <optional>

#include "engine/operations/registry.hpp"

namespace roundel::detail {

/// The longest that a thread of this rank has been waiting.
Time longest_block(Registry& registry, Time now);

/// Lists the operations that have been in flight for `age` or longer, if there are any.
std::optional<StallNotice> stall_notice_about(Registry& registry, Time now, Time age);

StallReply reply_to(const StallQuery& query, Registry& registry, int rank, Time now);

}  // namespace roundel::detail
