#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "nccl/collectives/fused_view.hpp"
#include "nccl/runtime/communicator.hpp"
#include "roundel/tensor.hpp"

namespace roundel::nccl {

/// The communicator, stream and buffer that a group's collectives use. `backend.h` calls the group
/// a team.
struct ActiveGroup {
  const Communicator& communicator;
  cudaStream_t stream;
  /// The fusion buffer, which all groups share. It has the same size on all ranks.
  std::span<std::byte> buffer;
  bool reproducible;
  /// Whether the job's tensors lie in registered memory, on all ranks.
  bool registered = false;

  [[nodiscard]] int rank() const { return communicator.rank(); }
  [[nodiscard]] int size() const { return communicator.size(); }
};

struct Reduction {
  DType dtype = DType::UInt8;
  DType wire = DType::UInt8;
  ReduceOp op = ReduceOp::Sum;
  int members = 1;
  double prescale = 1;
  double postscale = 1;
  /// In device memory. This rank's input is multiplied by it.
  const double* weight = nullptr;
};

/// The elements in each of `regions` equal, aligned parts of `bytes`.
std::size_t region_length(std::size_t bytes, std::size_t regions, std::size_t element_size);

// These enqueue a job of that kind; see roundel/backend.h.
void allreduce(const ActiveGroup& group, const Reduction& reduction, const FusedView& fused);
void adasum(const ActiveGroup& group, const Reduction& reduction, const FusedView& fused,
            std::span<const int> positions);
void reducescatter(const ActiveGroup& group, const Reduction& reduction,
                   std::span<const FusedView> shares);
void broadcast_allgather(const ActiveGroup& group, std::span<const FusedView> sources);
void alltoall(const ActiveGroup& group, std::span<const FusedView> outgoing,
              std::span<const FusedView> incoming);

/// Bytes to and from one rank.
struct SendRecv {
  std::span<const std::byte> outgoing{};
  std::span<std::byte> incoming{};
};

/// `transfers` is indexed by rank.
void send_recv(const ActiveGroup& group, std::span<const SendRecv> transfers);

}  // namespace roundel::nccl
