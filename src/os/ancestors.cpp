#include "os/ancestors.hpp"

#include <unistd.h>

#include <fstream>
#include <limits>
#include <string>

namespace roundel::detail {

std::vector<std::filesystem::path> ancestors() {
  std::vector<std::filesystem::path> folders;
  for (pid_t process = getppid(); process > 0;) {
    std::ifstream status(folders.emplace_back("/proc/" + std::to_string(process)) / "status");
    process = 0;
    for (std::string key; status >> key && key != "PPid:";) {
      status.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    }
    status >> process;
  }
  return folders;
}

bool was_started_with(const std::filesystem::path& process, const std::string& entry) {
  std::ifstream environment(process / "environ");
  for (std::string other; std::getline(environment, other, '\0');) {
    if (other == entry) return true;
  }
  return false;
}

}  // namespace roundel::detail
