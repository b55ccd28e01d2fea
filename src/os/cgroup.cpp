#include "os/cgroup.hpp"

#include <fstream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace roundel::detail {
namespace {

using Path = std::filesystem::path;

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

/// This process's cgroup in v2's hierarchy, or in the v1 hierarchy that has the CPU controller.
Path own_cgroup(const Path& root, bool is_v2) {
  std::ifstream lines(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(lines, number, ':') && std::getline(lines, controllers, ':') &&
         std::getline(lines, path)) {
    if (is_v2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return {};
}

/// Without a quota, v1 has -1 and v2 has "max".
std::optional<double> quota_in(const Path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

/// For a line of mountinfo, the folders from the mount point down to this process's cgroup.
std::vector<Path> folders_under(const Path& root, const std::string& mount) {
  std::istringstream line(mount);
  const std::vector<std::string> fields(std::istream_iterator<std::string>(line), {});
  // The mounted folder and the mount point are fields 3 and 4. The type, the source and the
  // options come last.
  if (fields.size() < 10) return {};
  const std::string& type = fields[fields.size() - 3];
  if (type != "cgroup2" && !(type == "cgroup" && lists_cpu(fields.back()))) return {};
  // A container often has only its own part of the hierarchy mounted.
  const Path below = own_cgroup(root, type == "cgroup2").lexically_relative(fields[3]);
  if (below.empty() || *below.begin() == "..") return {};
  std::vector<Path> folders{root / Path(fields[4]).relative_path()};
  for (const Path& name : below) folders.push_back(folders.back() / name);
  return folders;
}

}  // namespace

std::optional<double> cpu_quota(const std::filesystem::path& root) {
  std::optional<double> least;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string mount; std::getline(mounts, mount);) {
    for (const Path& folder : folders_under(root, mount)) {
      const std::optional<double> quota = quota_in(folder);
      if (quota && (!least || *quota < *least)) least = quota;
    }
  }
  return least;
}

}  // namespace roundel::detail
