#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace roundel::launcher {

struct ProcessInfo {
  pid_t id = 0;
  pid_t parent = 0;
  /// The first 15 letters of its program's name.
  std::string name;
};

/// All processes that /proc shows.
std::vector<ProcessInfo> list_processes();

}  // namespace roundel::launcher
