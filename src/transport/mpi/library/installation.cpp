#include "transport/mpi/library/installation.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <vector>

#include "os/environment.hpp"
#include "os/processes.hpp"
#include "util/fail.hpp"
#include "util/paths.hpp"

namespace roundel::detail {
namespace {

using Path = std::filesystem::path;

/// Debian's name for libmpi.so.12.
constexpr std::string_view kDebianMpich = "libmpich.so.12";
/// The programs that start the ranks on a host, for MPICH and for Open MPI 5 and 4.
constexpr auto kLaunchers = std::to_array<std::string_view>(
    {"hydra_pmi_proxy", "prted", "prterun", "prte", "orted", "orterun"});

bool is_file(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

Path without_links(const Path& path) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(path, ignored);
}

std::vector<Path> folders_in(const char* name) {
  std::vector<Path> folders;
  std::istringstream list(variable(name));
  for (std::string entry; std::getline(list, entry, ':');) {
    // Skip relative paths, which could name a different folder in each process.
    if (entry.starts_with('/')) folders.emplace_back(entry);
  }
  return folders;
}

/// The folder above the one that holds this code: the Python package, or CMake's prefix.
Path own_prefix() {
  Dl_info info{};
  link_map* file = nullptr;
  dladdr1(kDebianMpich.data(), &info, reinterpret_cast<void**>(&file), RTLD_DL_LINKMAP);
  const Path path = *file->l_name == 0 ? without_links("/proc/self/exe") : Path(file->l_name);
  return path.lexically_normal().parent_path().parent_path();
}

/// Where pip has put the `mpich` package if it came with Roundel.
Path python_prefix() {
  Path package = own_prefix();
  if (!is_file(package / "__init__.py")) return package;
  const Path site = package.parent_path();
  const bool is_usual = site.filename().string().ends_with("-packages");
  return is_usual ? site.parent_path().parent_path().parent_path() : site;
}

struct SearchFolder {
  /// A folder of libraries, or a prefix that has one.
  Path folder;
  std::string reason;
};

// Prefer an MPI that the user has loaded to pip's, since a site's MPI is built for its network.
std::vector<SearchFolder> places_to_search() {
  std::vector<SearchFolder> places;
  if (const Path mpiexec = variable("ROUNDEL_MPIEXEC"); mpiexec.is_absolute()) {
    places.push_back({mpiexec.parent_path().parent_path(), "ROUNDEL_MPIEXEC is its launcher"});
  }
  for (const pid_t ancestor : ancestors_of(getpid())) {
    const Path program = without_links(fmt::format("/proc/{}/exe", ancestor));
    if (std::ranges::count(kLaunchers, program.filename().native()) == 0) continue;
    places.push_back(
        {program.parent_path().parent_path(), "its launcher has started this process"});
  }
  for (const Path& folder : folders_in("LD_LIBRARY_PATH")) {
    places.push_back({folder, "it is in LD_LIBRARY_PATH"});
  }
  places.push_back({python_prefix(), "it is installed in the same environment as Roundel"});
  for (const Path& folder : folders_in("PATH")) {
    if (!is_file(folder / "mpiexec")) continue;
    places.push_back({without_links(folder).parent_path(), "its mpiexec is in PATH"});
  }
  for (const char* prefix : {"/usr/local", "/usr"}) places.push_back({prefix, "the system has it"});
  return places;
}

MpiFamily family_of(const Path& library) {
  const bool is_open_mpi = without_links(library).filename().string().starts_with("libmpi.so.40");
  return is_open_mpi ? MpiFamily::OpenMpi : MpiFamily::Mpich;
}

Path library_in(const Path& folder, std::optional<MpiFamily> family) {
  for (const char* below : {"", "lib", "lib64", ROUNDEL_MULTIARCH_FOLDER, "lib/release"}) {
    for (const std::string_view name : {kDebianMpich, {"libmpi.so.12"}, {"libmpi.so.40"}}) {
      const Path library = folder / below / name;
      if (is_file(library) && (!family || family_of(library) == *family)) return library;
    }
  }
  return {};
}

Path mpiexec_for(const Path& library) {
  const Path prefix = without_links(library).parent_path().parent_path();
  // Debian can have several MPIs at once, and its plain `mpiexec` is then Open MPI's.
  const bool is_open_mpi = family_of(library) == MpiFamily::OpenMpi;
  for (const Path& folder : {prefix / "bin", prefix.parent_path() / "bin"}) {
    for (const char* name : {is_open_mpi ? "mpiexec.openmpi" : "mpiexec.mpich", "mpiexec"}) {
      if (access((folder / name).c_str(), X_OK) == 0) return folder / name;
    }
    if (!prefix.filename().string().starts_with("lib")) break;
  }
  return {};
}

MpiInstallation installation_of(const Path& library, std::string reason) {
  return {library, mpiexec_for(library), family_of(library), std::move(reason)};
}

MpiInstallation named_by_setting(const std::string& setting, std::optional<MpiFamily> family) {
  const Path path = std::filesystem::absolute(local_path(setting));
  Path library = is_file(path) ? path : library_in(path, family);
  if (library.empty()) library = library_in(path, std::nullopt);
  if (library.empty()) {
    refuse("{}='{}' is not an MPI library, or a folder with libmpi.so.12 or libmpi.so.40",
           kMpiVariable, setting);
  }
  if (family && family_of(library) != *family) {
    refuse("{}='{}' is {}, but this launcher needs {}: unset it, or start the job with roundelrun",
           kMpiVariable, setting, name_of(family_of(library)), name_of(*family));
  }
  return installation_of(library, fmt::format("{} names it", kMpiVariable));
}

}  // namespace

std::string_view name_of(MpiFamily family) {
  return family == MpiFamily::OpenMpi ? "Open MPI" : "MPICH";
}

MpiInstallation find_mpi(std::optional<MpiFamily> family) {
  if (const std::string setting = variable(kMpiVariable); !setting.empty()) {
    return named_by_setting(setting, family);
  }
  for (const auto& [folder, reason] : places_to_search()) {
    const Path library = library_in(folder, family);
    if (!library.empty()) return installation_of(library, reason);
  }
  if (family == MpiFamily::OpenMpi) {
    fail(ErrorCode::System,
         "the launcher is Open MPI's, but libmpi.so.40 was not found: set {} to the folder that "
         "Open MPI is installed in, or start the job with roundelrun",
         kMpiVariable);
  }
  fail(ErrorCode::System,
       "{} was found: `pip install mpich`, or set {} to the folder that one is installed in",
       family ? "this launcher needs an MPI of MPICH's family, and none" : "no MPI", kMpiVariable);
}

// mpi4py asks the loader for libmpi.so.12. The package has an empty library of that name, which
// depends on Debian's.
Path library_for_mpi4py(const Path& library) {
  const Path alias = own_prefix() / "lib/debian/libmpi.so.12";
  const bool needs_alias = without_links(library).filename().string().starts_with(kDebianMpich);
  return needs_alias && is_file(alias) ? alias : library;
}

}  // namespace roundel::detail
