// Python sees operations as integer handles. All of this needs the GIL.
#pragma once

#include <cstdint>

#include <nanobind/nanobind.h>

#include "roundel/engine.hpp"

namespace roundel::python {

/// `inputs` and `outputs` are the capsules whose memory the engine uses. They are held with the
/// handle and not by the operation, because the engine's threads cannot drop Python objects.
///
/// synchronize() returns `result`, or `finish(result)` unless `finish` is None. A result of None
/// stands for a list of the outputs, as take_output() gives them. An alltoall's received splits end
/// that list.
std::int64_t add_handle(Work work, nanobind::handle inputs, nanobind::handle outputs,
                        nanobind::handle result, nanobind::handle finish);

/// True for an unknown handle too, since no operation is left to wait for.
bool poll(std::int64_t handle);
/// The same, without doing any of the engine's work.
bool has_ended(std::int64_t handle);
/// Whether the operation has failed because a rank has exited or shut down.
bool has_lost_a_rank(std::int64_t handle);

/// Returns whether the operation has ended within that time. The handle stays valid.
bool wait_for(std::int64_t handle, double seconds);

/// Waits and forgets the handle; an unknown one gives None. If a signal handler raises meanwhile,
/// the handle stays valid.
nanobind::object synchronize(std::int64_t handle);

/// Like synchronize(), but only for an operation in host memory that has no `finish` and succeeds
/// within a millisecond. Otherwise it returns false, and the handle stays valid.
bool try_synchronize(std::int64_t handle);

/// `counter()` gives the number of collectives that the framework has run on its own NCCL groups.
/// If it grows during an operation on a GPU, synchronize() raises.
void refuse_overlap_with(nanobind::handle counter);

/// Releases the GIL, and throws if a signal handler raises.
void wait_interruptibly(const Work& work);

}  // namespace roundel::python
