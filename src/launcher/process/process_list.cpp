#include "launcher/process/process_list.hpp"

#include <charconv>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace roundel::launcher {

std::vector<ProcessInfo> list_processes() {
  std::vector<ProcessInfo> processes;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::string number = entry.path().filename();
    ProcessInfo process;
    if (std::from_chars(number.data(), number.data() + number.size(), process.id).ec != std::errc{})
      continue;
    std::ostringstream contents;
    contents << std::ifstream(entry.path() / "stat").rdbuf();
    // The state and the parent follow the program's name, which may hold anything.
    const std::string stat = contents.str();
    const std::size_t name_start = stat.find('(') + 1;
    const std::size_t name_end = stat.rfind(')');
    std::istringstream fields(stat.substr(name_end + 1));
    char state = 0;
    if (!(fields >> state >> process.parent)) continue;
    process.name = stat.substr(name_start, name_end - name_start);
    processes.push_back(std::move(process));
  }
  return processes;
}

}  // namespace roundel::launcher
