#include "launcher/job/caller.hpp"

#include <fcntl.h>
#include <sys/prctl.h>

#include <cstdlib>

#include "launcher/process/spawn.hpp"

namespace roundel::launcher {
namespace {

/// Reads the variable and unsets it, since ranks that inherit it may start jobs of their own.
const std::string& directory() {
  static const std::string path = [] {
    constexpr const char* kVariable = "ROUNDEL_INTERNAL_EXCHANGE";
    std::string value = variable(kVariable);
    unsetenv(kVariable);
    return value;
  }();
  return path;
}

}  // namespace

std::string payload_from_caller() {
  if (directory().empty()) return "";
  prctl(PR_SET_PDEATHSIG, SIGTERM);  // Nobody else would take the results.
  return read_file(directory() + "/payload");
}

bool write_for_caller(const std::string& name, std::string_view bytes) {
  if (directory().empty()) return false;
  const Descriptor file(
      open((directory() + "/" + name).c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  return file.is_open() && write_all(file.number(), bytes);
}

}  // namespace roundel::launcher
