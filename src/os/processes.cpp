#include "os/processes.hpp"

#include <filesystem>
#include <fstream>
#include <sstream>

#include "util/number.hpp"

namespace roundel::detail {
namespace {

std::ifstream open_in_proc(pid_t id, const char* file) {
  return std::ifstream("/proc/" + std::to_string(id) + "/" + file);
}

}  // namespace

std::optional<ProcessInfo> find_process(pid_t id) {
  std::ostringstream contents;
  contents << open_in_proc(id, "stat").rdbuf();
  // The state and the parent's pid come after the program's name, which may contain any character.
  const std::string stat = contents.str();
  const std::size_t name_start = stat.find('(') + 1;
  const std::size_t name_end = stat.rfind(')');
  std::istringstream fields(stat.substr(name_end + 1));
  char state = 0;
  pid_t parent = 0;
  if (!(fields >> state >> parent)) return std::nullopt;
  return ProcessInfo{id, parent, stat.substr(name_start, name_end - name_start)};
}

std::vector<ProcessInfo> list_processes() {
  std::vector<ProcessInfo> processes;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto id = parse_number<pid_t>(entry.path().filename().native());
    if (auto process = id ? find_process(*id) : std::nullopt)
      processes.push_back(std::move(*process));
  }
  return processes;
}

std::vector<pid_t> ancestors_of(pid_t id) {
  std::vector<pid_t> ancestors;
  for (auto process = find_process(id); process && process->parent > 0;
       process = find_process(process->parent))
    ancestors.push_back(process->parent);
  return ancestors;
}

bool was_started_with(pid_t id, const std::string& entry) {
  std::ifstream environment = open_in_proc(id, "environ");
  for (std::string other; std::getline(environment, other, '\0');) {
    if (other == entry) return true;
  }
  return false;
}

}  // namespace roundel::detail
