#include <dlfcn.h>

#include <csignal>
#include <cstdlib>
#include <vector>

#include "transport/mpi/library/binding.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

struct Library {
  void* handle;

  [[nodiscard]] MpiFamily family() const {
    return dlsym(handle, "ompi_mpi_comm_world") == nullptr ? MpiFamily::Mpich : MpiFamily::OpenMpi;
  }

  [[nodiscard]] bool is_running() const {
    int running = 0;
    reinterpret_cast<int (*)(int*)>(dlsym(handle, "MPI_Initialized"))(&running);
    return running != 0;
  }

  [[nodiscard]] std::filesystem::path file() const {
    Dl_info info{};
    dladdr(dlsym(handle, "PMPI_Init"), &info);
    return info.dli_fname;
  }
};

Library loaded_library{};
// Never destroyed, since exit handlers use it.
Mpi* loaded = nullptr;

/// The global scope comes first, since a profiler's functions are there.
std::vector<Library> libraries_in_process() {
  std::vector<Library> libraries;
  if (dlsym(RTLD_DEFAULT, "PMPI_Init") != nullptr) libraries.push_back({RTLD_DEFAULT});
  for (const char* name : {"libmpi.so.12", "libmpich.so.12", "libmpi.so.40", "libmpi_abi.so.1"}) {
    if (void* const handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD)) libraries.push_back({handle});
  }
  return libraries;
}

/// A framework may link to an MPI that it never starts, and that does not suit the launcher.
std::optional<Library> library_in_process(std::optional<MpiFamily> family) {
  if (loaded != nullptr) return loaded_library;
  std::optional<Library> suitable;
  for (const Library& library : libraries_in_process()) {
    if (library.is_running()) return library;
    if (!suitable && (!family || library.family() == *family)) suitable = library;
  }
  return suitable;
}

/// Intel's library from PyPI finds its network plugins only through this variable.
void point_at_intels_providers(const std::filesystem::path& library) {
  const std::filesystem::path folder = library.parent_path() / "libfabric";
  std::error_code ignored;
  if (exists(folder / "libtcp-fi.so", ignored)) setenv("FI_PROVIDER_PATH", folder.c_str(), 0);
}

Library open_library(const MpiInstallation& installation) {
  point_at_intels_providers(installation.library);
  // Loading UCX installs a handler for SIGHUP. Child processes would then stop ignoring that
  // signal, even under nohup.
  struct sigaction hang_up{};
  sigaction(SIGHUP, nullptr, &hang_up);
  void* const handle = dlopen(installation.library.c_str(), RTLD_LAZY | RTLD_LOCAL);
  sigaction(SIGHUP, &hang_up, nullptr);
  if (handle == nullptr || dlsym(handle, "PMPI_Init") == nullptr) {
    fail(ErrorCode::System,
         "cannot load MPI ({}). It was chosen because {}: mend it, or set {} to another", dlerror(),
         installation.reason, kMpiVariable);
  }
  return {handle};
}

}  // namespace

Mpi& load_mpi(std::optional<MpiFamily> family) {
  if (loaded == nullptr) {
    const std::optional<Library> present = library_in_process(family);
    loaded_library = present ? *present : open_library(find_mpi(family));
    loaded = bind_mpi(loaded_library.handle).release();
  }
  return *loaded;
}

Mpi& mpi() { return *loaded; }

bool mpi_is_running() {
  const std::optional<Library> library = library_in_process(std::nullopt);
  return library && library->is_running();
}

MpiInstallation chosen_mpi(std::optional<MpiFamily> family) {
  const std::optional<Library> library = library_in_process(family);
  if (!library) return find_mpi(family);
  return {library->file(), {}, library->family(), "it is in the process"};
}

}  // namespace roundel::detail
