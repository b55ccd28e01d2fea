#include "util/paths.hpp"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>

#include "util/fail.hpp"

namespace roundel::detail {

std::filesystem::path local_path(const std::filesystem::path& given) {
  const std::string& text = given.native();
  const std::string first = text.substr(0, text.find('/'));
  // Python's pathlib leaves only one slash after the scheme.
  if (first.ends_with(':') && first.size() < text.size()) {
    refuse(
        "'{}' is a URL, but only file systems are supported: mount the storage, or give a local "
        "path and copy the files",
        text);
  }
  if (!first.starts_with('~')) return given;
  const char* const home = std::getenv("HOME");
  if (first == "~" && home != nullptr) return home + text.substr(1);
  const passwd* const user = first == "~" ? getpwuid(getuid()) : getpwnam(first.c_str() + 1);
  return user == nullptr ? given : std::filesystem::path(user->pw_dir + text.substr(first.size()));
}

}  // namespace roundel::detail
