// What a rank says about its operations in flight when they do not complete; see StallInspector.
#pragma once

#include <optional>

#include "engine/operations/registry.hpp"

namespace roundel::detail {

/// The longest that a thread of this rank has been waiting.
Time longest_block(Registry& registry, Time now);

/// About the operations that have been in flight for `age` or longer, if there are any.
std::optional<StallNotice> stall_notice_about(Registry& registry, Time now, Time age);

StallReply reply_to(const StallQuery& query, Registry& registry, int rank, Time now);

}  // namespace roundel::detail
