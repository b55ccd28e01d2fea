#include "launcher/process/shim_command.hpp"

#include <unistd.h>

#include <map>

#include "launcher/process/spawn.hpp"
#include "os/processes.hpp"

namespace roundel::launcher {

void send_to_shims(ShimCommand command) {
  const std::string shim_name = shim_program().filename();
  std::map<pid_t, std::vector<detail::ProcessInfo>> children;
  for (const detail::ProcessInfo& process : detail::list_processes())
    children[process.parent].push_back(process);
  for (std::vector<pid_t> parents{getpid()}; !parents.empty();) {
    const std::vector<detail::ProcessInfo> generation = std::exchange(children[parents.back()], {});
    parents.pop_back();
    for (const detail::ProcessInfo& child : generation) {
      if (child.name == shim_name) {
        sigqueue(child.id, command_signal(), {.sival_int = static_cast<int>(command)});
      } else {
        parents.push_back(child.id);
      }
    }
  }
}

}  // namespace roundel::launcher
