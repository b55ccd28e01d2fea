#pragma once

#include <functional>

#include "pending_op.hpp"

namespace roundel::tensorflow {

/// Waits for the operation on this library's own thread, and then calls `finish`. TensorFlow's
/// threads must stay free, since one may be needed to start the operation that another rank is
/// waiting for.
void when_ended(PendingOpPtr pending_op, std::function<void()> finish);

}  // namespace roundel::tensorflow
