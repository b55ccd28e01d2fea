#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "communicator.hpp"
#include "fused_view.hpp"
#include "roundel/tensor.hpp"

namespace roundel::nccl {

/// Where the collectives of a team run.
struct Team {
  const Communicator& communicator;
  cudaStream_t stream;
  /// The fusion buffer, which all teams share. It is as long on all ranks.
  std::span<std::byte> buffer;
  bool reproducible;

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

/// The elements in each of `cells` equal, aligned parts of `bytes`.
std::size_t cell_length(std::size_t bytes, std::size_t cells, std::size_t element_size);

// These enqueue a job of that kind; see roundel/backend.h.
void allreduce(const Team& team, const Reduction& reduction, const Parcel& parcel);
void adasum(const Team& team, const Reduction& reduction, const Parcel& parcel,
            std::span<const int> positions);
void reducescatter(const Team& team, const Reduction& reduction, std::span<const Parcel> shares);
void spread(const Team& team, std::span<const Parcel> sources);
void alltoall(const Team& team, std::span<const Parcel> outgoing, std::span<const Parcel> incoming);

/// Bytes to and from one rank.
struct Trade {
  std::span<const std::byte> outgoing{};
  std::span<std::byte> incoming{};
};

/// `trades` are by rank.
void trade(const Team& team, std::span<const Trade> trades);

}  // namespace roundel::nccl
