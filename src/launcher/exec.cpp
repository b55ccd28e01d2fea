#include "launcher/exec.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include <boost/algorithm/string/split.hpp>

#include "core/fail.hpp"

namespace roundel::launcher {
namespace {

bool is_executable(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

}  // namespace

bool is_runnable(const std::string& program) {
  if (program.find('/') != std::string::npos) return is_executable(program);
  const char* path = std::getenv("PATH");
  std::vector<std::string> folders;
  boost::split(folders, std::string(path == nullptr ? "/bin:/usr/bin" : path),
               [](char letter) { return letter == ':'; });
  return std::any_of(folders.begin(), folders.end(), [&](const std::filesystem::path& folder) {
    return is_executable(folder / program);
  });
}

void exec(std::vector<std::string> command) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  execvp(argv.front(), argv.data());
  detail::fail(ErrorCode::System, "cannot run '{}': {}", command.front(),
               std::generic_category().message(errno));
}

}  // namespace roundel::launcher
