// Splits a collective into a start call and a done call, so that XLA's stream can compute in
// between.
//
// Both calls alias each result to its argument, and only the done call uses the start call's
// results. So XLA does not touch the buffers while the collective runs.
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
