// Finds an MPI on this machine. It only looks at files, so the launcher can use it too.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace roundel::detail {

/// Names the MPI to use: its library, or the folder that it is installed in.
constexpr const char* kMpiVariable = "ROUNDEL_MPI";

/// MPIs of one family share an ABI, and can start under each other's launchers. The MPICH family
/// includes Intel MPI, Cray MPICH and MVAPICH.
enum class MpiFamily : std::uint8_t { Mpich, OpenMpi };

std::string_view name_of(MpiFamily family);

struct MpiInstallation {
  std::filesystem::path library;
  /// Empty if it has none.
  std::filesystem::path mpiexec;
  MpiFamily family;
  /// Why this MPI was chosen. The text follows the words "chosen because".
  std::string reason;
};

/// Throws an Error that says what to install if there is none, or none of that family.
MpiInstallation find_mpi(std::optional<MpiFamily> family = std::nullopt);

/// The file to give mpi4py so that it uses `library`.
std::filesystem::path library_for_mpi4py(const std::filesystem::path& library);

}  // namespace roundel::detail
