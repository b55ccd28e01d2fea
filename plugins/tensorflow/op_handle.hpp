// A OpHandle is the tensor that leads from a Start op to its Wait. Any thread may call these.
#pragma once

#include <optional>

#include "pending_op.hpp"

namespace roundel::tensorflow {

/// If the OpHandle is dropped unused, as when another node fails the step, the flight is kept until
/// it has ended.
///
/// The OpHandle also holds the operation's position among the unnamed ones of its ranks. One that
/// stands for the gradient of another takes that one's `position`.
Reference make_op_handle(PendingOpPtr pending_op, std::optional<std::int64_t> position);

/// How many unnamed operations of these ranks have started since the one at `position`. The ranks
/// agree on that, although their positions differ after a join.
std::int64_t unnamed_since(std::int64_t position, const std::vector<std::int32_t>& ranks);

/// A OpHandle can be redeemed once.
PendingOpPtr take_pending_op(const Reference& op_handle);

/// Returns when no operation that has had a OpHandle is in flight under this request's name.
void await_turn(const Request& request);

}  // namespace roundel::tensorflow
