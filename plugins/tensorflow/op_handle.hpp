// An op handle is the tensor that a Start op passes to its Wait op. The ops' definitions must go on
// calling it `ticket`, because SavedModels refer to outputs by name.
// Any thread may call these functions.
#pragma once

#include <optional>

#include "pending_op.hpp"

namespace roundel::tensorflow {

/// If the handle is dropped unused, as when another node fails the step, the operation is kept
/// alive until it has ended.
///
/// The handle also holds the operation's position among the unnamed operations of its ranks. The
/// handle of a gradient takes the `position` of its forward operation.
///
/// `dtype` is ROUNDEL_INT64, or ROUNDEL_INT32 for the same bytes as two rows.
TensorRef make_op_handle(PendingOpPtr pending_op, std::optional<std::int64_t> position,
                         std::int32_t dtype);

/// How many unnamed operations of these ranks have started since the one at `position`. The ranks
/// agree on that, although their positions differ after a join.
std::int64_t unnamed_since(std::int64_t position, const std::vector<std::int32_t>& ranks);

/// Returns the handle's operation. Each handle can be used only once.
PendingOpPtr take_pending_op(const TensorRef& op_handle);

/// Waits until no operation with a handle is in flight under this request's name.
void await_turn(const Request& request);

}  // namespace roundel::tensorflow
