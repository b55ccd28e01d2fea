// Reads from the environment which launcher has started this process. Launchers nest, as in
// `srun torchrun`, and the innermost one counts.
#pragma once

#include <optional>

#include "transport/bootstrap/rendezvous.hpp"
#include "transport/mpi/library/installation.hpp"

namespace roundel::detail {

struct Launch {
  enum class Kind : std::uint8_t {
    Alone,
    /// MPI reaches its launcher through PMI_FD.
    PmiDescriptor,
    /// MPI reaches its launcher by itself.
    OtherMpi,
    /// Roundel stands in for MPI's launcher.
    Store,
  };

  Kind kind = Kind::Alone;
  /// The MPI family that this launcher needs, if it needs a particular one.
  std::optional<MpiFamily> family{};
  Rendezvous rendezvous{};
};

/// `offered` is a rendezvous that the program already has, such as its torch.distributed group's.
/// An MPI launcher with several ranks takes precedence over it.
Launch detect_launch(const std::optional<Rendezvous>& offered);

/// Call this when MPI reports a single process. Throws an Error if a launcher has started several,
/// since each would train a model of its own.
void refuse_other_ranks(bool program_started_mpi);

}  // namespace roundel::detail
