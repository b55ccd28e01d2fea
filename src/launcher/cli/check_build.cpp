#include <fmt/format.h>

#include "launcher/cli/about.hpp"
#include "roundel/error.hpp"
#include "transport/mpi/library/installation.hpp"

namespace roundel::launcher {
namespace {

/// Only looks for the module, since importing a framework takes many seconds.
bool has_module(const std::string& name) {
  const std::string python = variable(kPythonVariable);
  return !python.empty() &&
         output_of(
             {python, "-c",
              "import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]).origin)",
              name});
}

std::string describe_mpi() {
  try {
    const detail::MpiInstallation mpi = detail::find_mpi();
    return fmt::format(
        "MPI:\n    library: {}\n    family: {}\n    mpiexec: {}\n    chosen because {}\n",
        mpi.library.string(), detail::name_of(mpi.family),
        mpi.mpiexec.empty() ? "none beside it" : mpi.mpiexec.string(), mpi.reason);
  } catch (const Error& error) {
    return fmt::format("MPI:\n    {}\n", error.what());
  }
}

}  // namespace

std::string describe_build() {
  const auto box = [](const std::string& name) { return has_module(name) ? 'X' : ' '; };
  return fmt::format(R"(Roundel v{}:

Available Frameworks:
    [{}] TensorFlow
    [{}] PyTorch
    [{}] JAX
    [ ] MXNet

Available Controllers:
    [X] MPI
    [ ] Gloo

Available Tensor Operations:
    [{}] NCCL
    [ ] DDL
    [ ] CCL
    [X] MPI
    [ ] Gloo

{})",
                     ROUNDEL_VERSION, box("tensorflow"), box("torch"), box("jax"),
                     ROUNDEL_NCCL_VERSION > 0 ? 'X' : ' ', describe_mpi());
}

}  // namespace roundel::launcher
