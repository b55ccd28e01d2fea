// Runs the kernels' own code on the host, one thread after another.

#include "nccl/kernels/fold_kernels.hpp"
#include "nccl/kernels/move_kernel.hpp"
#include "stand_in/machine.hpp"

namespace roundel::nccl {
namespace {

using stand_in::Machine;

template <std::size_t Capacity>
bool may_run(const Move<Capacity>& move, int gpu) {
  ++stand_in::controls().moves;
  for (std::size_t index = 0; index < move.count; ++index) {
    const CopyRange& copy_range = move.copy_ranges[index];
    if (copy_range.from != copy_range.to)
      stand_in::controls().copied_bytes += copy_range.elements * size_of(move.conversion.to);
    if (!Machine::get().may_touch(gpu, copy_range.from,
                                  copy_range.elements * size_of(move.conversion.from)) ||
        !Machine::get().may_touch(gpu, copy_range.to,
                                  copy_range.elements * size_of(move.conversion.to))) {
      return false;
    }
  }
  return true;
}

bool may_run(const Fold& fold, int gpu) {
  const std::size_t size = size_of(fold.dtype);
  return Machine::get().may_touch(gpu, fold.from,
                                  ((fold.vectors - 1) * fold.stride + fold.elements) * size) &&
         Machine::get().may_touch(gpu, fold.to, fold.elements * size);
}

bool may_run(const Products& products, int gpu) {
  return Machine::get().may_touch(gpu, products.from,
                                  products.vectors * products.stride * size_of(products.dtype));
}

bool may_run(const AdasumWeights& arguments, int gpu) {
  return Machine::get().may_touch(gpu, arguments.weights, arguments.vectors * sizeof(double));
}

}  // namespace

template <class Arguments>
cudaError_t launch(const Arguments& arguments, unsigned blocks, cudaStream_t stream) {
  if (blocks == 0) return cudaErrorInvalidConfiguration;
  return stand_in::enqueue(stream, [=](int gpu) {
    if constexpr (std::is_same_v<Arguments, FailContext>) {
      Machine::get().errors[gpu] = cudaErrorAssert;
    } else if (may_run(arguments, gpu)) {
      // Backwards, since a device promises no order.
      for (unsigned block = blocks; block-- > 0;) {
        for (unsigned thread = kThreads; thread-- > 0;) run_thread(arguments, block, thread);
      }
    }
  });
}

cudaError_t load_kernels() { return cudaSuccess; }

template cudaError_t launch(const SmallMove&, unsigned, cudaStream_t);
template cudaError_t launch(const LargeMove&, unsigned, cudaStream_t);
template cudaError_t launch(const Fold&, unsigned, cudaStream_t);
template cudaError_t launch(const Products&, unsigned, cudaStream_t);
template cudaError_t launch(const AdasumWeights&, unsigned, cudaStream_t);
template cudaError_t launch(const FailContext&, unsigned, cudaStream_t);

}  // namespace roundel::nccl
