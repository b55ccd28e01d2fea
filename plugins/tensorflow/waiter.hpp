#pragma once

#include <functional>

#include "pending_op.hpp"

namespace roundel::tensorflow {

/// Has a thread of the library's wait for the flight and then call `finish`. One of TensorFlow's
/// may be needed to start the operation that another rank is waiting for.
void when_ended(PendingOpPtr pending_op, std::function<void()> finish);

}  // namespace roundel::tensorflow
