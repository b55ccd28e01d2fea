#pragma once

#include <optional>
#include <string>

#include "launcher/process/interfaces.hpp"
#include "launcher/process/spawn.hpp"

namespace roundel::launcher {

/// Runs `command` on the host, and asks nobody anything.
Words ssh_command(const Words& options, const std::string& host, const Words& command);

/// As route_to(), for a name that may be an alias in ssh's configuration.
std::optional<Route> route_for_ssh(const std::string& host);

/// Without the space around it.
std::string last_line_of(std::string text);

}  // namespace roundel::launcher
