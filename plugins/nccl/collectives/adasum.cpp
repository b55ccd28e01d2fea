// Adasum is a sum with one weight for each rank, which follows from the dot products of the ranks'
// tensors. The weights are found on the device and stay there, so the host waits for nothing.

#include <algorithm>
#include <bit>

#include "kernels/adasum_weights.hpp"
#include "nccl/collectives/collectives.hpp"
#include "nccl/kernels/kernels.hpp"
#include "nccl/runtime/cuda.hpp"
#include "util/fail.hpp"

namespace roundel::nccl {
namespace {

/// The lanes' partial sums are added in two passes. Each addition combines at most this many.
constexpr std::size_t kFoldWidth = 128;

/// The layout of the buffer's second half. The weights come last, so that the sum that uses them
/// does not overwrite them.
struct Scratch {
  Scratch(const ActiveGroup& group, int members, std::size_t elements)
      : pairs(detail::index_of_product(members, 0)),
        weights(reinterpret_cast<double*>(group.buffer.data() + group.buffer.size()) -
                detail::round_up(members, Range::kGrain)),
        sums(reinterpret_cast<double*>(group.buffer.data() + group.buffer.size() / 2)) {
    const auto room = static_cast<std::size_t>(std::max<std::ptrdiff_t>(weights - sums, 0)) / pairs;
    if (room == 0) {
      detail::fail(ErrorCode::OutOfMemory,
                   "ROUNDEL_DEVICE_BUFFER is too small for Adasum on {} ranks", members);
    }
    lanes = std::bit_floor(std::min({room, kFoldWidth * kFoldWidth, elements / 64 + 1}));
  }

  std::size_t pairs;
  double* weights;
  double* sums;
  std::size_t lanes = 1;
};

void clear(const ActiveGroup& group, void* data, std::size_t bytes) {
  check(cudaMemsetAsync(data, 0, bytes, group.stream), "cudaMemsetAsync");
}

// Each rank gets one part of every window from all ranks.
void add_products(const ActiveGroup& group, const Reduction& reduction, const FusedView& fused,
                  std::span<const int> positions, const Scratch& scratch) {
  const std::size_t size = size_of(reduction.dtype);
  const std::size_t most =
      region_length(group.buffer.size() / 2, reduction.members, size) * group.size();
  std::byte* const inbox = group.buffer.data();
  std::vector<SendRecv> transfers(group.size());
  for (std::size_t index = 0; index * most < fused.all().end; ++index) {
    const Range window = fused.all().chunk(index, most);
    const std::size_t length = window.part(group.rank(), group.size()).size();
    for (int rank = 0; rank < group.size(); ++rank) {
      const Range part = window.part(rank, group.size());
      transfers[rank] = {{fused.contiguous_input(part), part.size() * size},
                         {inbox + positions[rank] * length * size, length * size}};
    }
    if (group.size() < reduction.members) clear(group, inbox, reduction.members * length * size);
    send_recv(group, transfers);
    const Products products{inbox,         scratch.sums,      length,         length,
                            scratch.lanes, reduction.members, reduction.dtype};
    check(
        launch(products, detail::divide_up(scratch.lanes * scratch.pairs, kThreads), group.stream),
        "launching Adasum's products");
  }
}

void find_weights(const ActiveGroup& group, int members, const Scratch& scratch) {
  auto* const sums = reinterpret_cast<std::byte*>(scratch.sums);
  for (std::size_t lanes = scratch.lanes; lanes > 1;) {
    const std::size_t width = std::min(lanes, kFoldWidth);
    lanes /= width;
    const std::size_t count = lanes * scratch.pairs;
    const Fold fold{sums, sums, count, count, static_cast<int>(width), DType::Float64};
    check(launch(fold, detail::divide_up(count, kThreads), group.stream), "launching a fold");
  }
  group.communicator.run_grouped("Adasum", [&](const Library& nccl, ncclComm_t comm) {
    return nccl.allreduce(sums, sums, scratch.pairs, ncclFloat64, ncclSum, comm, group.stream);
  });
  check(launch(AdasumWeights{scratch.sums, scratch.weights, members}, 1, group.stream),
        "launching Adasum's weights");
}

}  // namespace

void adasum(const ActiveGroup& group, const Reduction& reduction, const FusedView& fused,
            std::span<const int> positions) {
  if (fused.all().size() == 0) return;
  const Scratch scratch(group, reduction.members, fused.all().size());
  clear(group, scratch.sums, scratch.lanes * scratch.pairs * sizeof(double));
  add_products(group, reduction, fused, positions, scratch);
  find_weights(group, reduction.members, scratch);

  ActiveGroup without_weights = group;
  without_weights.buffer = {group.buffer.data(), reinterpret_cast<std::byte*>(scratch.weights)};
  Reduction sum = reduction;
  sum.op = ReduceOp::Sum;
  sum.weight = scratch.weights + positions[group.rank()];
  allreduce(without_weights, sum, fused);
}

}  // namespace roundel::nccl
