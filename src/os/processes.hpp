// What /proc shows of other processes.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace roundel::detail {

struct ProcessInfo {
  pid_t id = 0;
  pid_t parent = 0;
  /// The first 15 letters of its program's name.
  std::string name;
};

std::optional<ProcessInfo> find_process(pid_t id);

std::vector<ProcessInfo> list_processes();

/// The process's parent, its grandparent and so on.
std::vector<pid_t> ancestors_of(pid_t id);

/// Whether the process got `entry`, a NAME=value, in its environment.
bool was_started_with(pid_t id, const std::string& entry);

}  // namespace roundel::detail
