#pragma once

#include <optional>
#include <string>

#include "launcher/process/spawn.hpp"
#include "os/interfaces.hpp"

namespace roundel::launcher {

/// Returns the ssh command line that runs `command` on the host without any prompt.
Words ssh_command(const Words& options, const std::string& host, const Words& command);

/// As detail::route_to(), for a name that may be an alias in ssh's configuration.
std::optional<detail::Route> route_for_ssh(const std::string& host);

/// Returns the last line of the text, trimmed.
std::string last_line_of(std::string text);

}  // namespace roundel::launcher
