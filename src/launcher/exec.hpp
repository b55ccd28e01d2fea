#pragma once

#include <string>
#include <vector>

namespace roundel::launcher {

/// Whether the name, looked up in PATH if it has no slash, is an executable file.
bool is_runnable(const std::string& program);

/// Replaces this process, with no shell in between. Throws an Error if that fails.
[[noreturn]] void exec(std::vector<std::string> command);

/// Runs the command as a child that gets this process's signals, and dies with it. Gives its exit
/// status, which is not 0 after a signal: Hydra can forget those of the ranks that it cleans up.
int run(std::vector<std::string> command);

}  // namespace roundel::launcher
