// Python sees operations as integer handles. All of this needs the GIL.
#pragma once

#include <cstdint>

#include <nanobind/nanobind.h>

#include "roundel/engine.hpp"

namespace roundel::python {

struct Pending {
  Work work;
  /// The capsules whose memory the engine uses. They are held here and not by the operation,
  /// because the engine's threads cannot drop Python objects.
  nanobind::object input{};
  nanobind::object output{};
  /// What synchronize() returns; None stands for a capsule of the engine's output.
  nanobind::object result{};
  /// Unless None, synchronize() returns `finish(result)`.
  nanobind::object finish{};
};

std::int64_t add_handle(Pending pending);

/// True for an unknown handle too, since no operation is left to wait for.
bool poll(std::int64_t handle);

/// Waits and forgets the handle; an unknown one gives None. If a signal handler raises meanwhile,
/// the handle stays valid.
nanobind::object synchronize(std::int64_t handle);

}  // namespace roundel::python
