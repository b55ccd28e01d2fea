#pragma once

#include <functional>

#include "bench/collective.hpp"
#include "roundel/engine.hpp"

namespace roundel::bench {

/// A collective's input and output. They are the same if it works in place.
struct Buffers {
  Tensor input;
  Tensor output;
};

/// Runs one collective to its end.
using Call = std::function<void()>;

Call roundel_call(const Engine& engine, Collective collective, const Buffers& buffers = {},
                  Compression compression = Compression::None);
/// Submits all the allreduces, and then waits.
Call roundel_call(const Engine& engine, const std::vector<Tensor>& tensors,
                  Compression compression);
Call mpi_call(const Problem& problem, const Buffers& buffers = {});

}  // namespace roundel::bench
