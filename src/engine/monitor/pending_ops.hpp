// What a rank says about its operations in flight when they do not complete; see Inquest.
#pragma once

#include <optional>

#include "engine/registry.hpp"

namespace roundel::detail {

/// The longest that a thread of this rank has been waiting.
Time longest_block(Registry& registry, Time now);

/// About the operations that have been in flight for `age` or longer, if there are any.
std::optional<Complaint> complaint_about(Registry& registry, Time now, Time age);

Answer answer_to(const Inquiry& inquiry, Registry& registry, int rank, Time now);

}  // namespace roundel::detail
