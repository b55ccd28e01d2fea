// A collective in two calls, between which XLA's stream goes on.
//
// Both calls alias each result to its argument, and the results of the start go only to the done.
// That is what keeps XLA from touching the buffers meanwhile.
#pragma once

#include "xla/frame.hpp"

namespace roundel::xla {

/// Submits the request, and never waits long for other ranks, which may run their starts in another
/// order. If the computation fails before done(), the wait happens when the computation ends.
///
/// On the CPU, and without has_execution_state(), it waits for the whole operation instead.
void start(const Frame& frame);

/// Makes the stream wait for the operation on these buffers, and throws its error.
void done(const Frame& frame);

}  // namespace roundel::xla
