#include "launcher/process/ssh.hpp"

#include <sstream>

#include <boost/algorithm/string/trim.hpp>

namespace roundel::launcher {

Words ssh_command(const Words& options, const std::string& host, const Words& command) {
  Words words{"ssh", "-xT", "-o", "BatchMode=yes"};
  words.insert(words.end(), options.begin(), options.end());
  // If ssh would ask about an unknown host key, nobody could answer. Override only that policy, and
  // keep any other.
  const std::string settings = output_of({"ssh", "-G", "--", host}).value_or("");
  if (settings.find("\nstricthostkeychecking ask\n") != std::string::npos) {
    words.insert(words.end(), {"-o", "StrictHostKeyChecking=accept-new"});
  }
  words.insert(words.end(), {"--", host, "exec " + for_shell(command)});
  return words;
}

std::string last_line_of(std::string text) {
  boost::trim(text);
  return text.substr(text.rfind('\n') + 1);
}

std::optional<detail::Route> route_for_ssh(const std::string& host) {
  if (auto route = detail::route_to(host)) return route;
  if (!is_runnable("ssh")) return std::nullopt;
  std::istringstream settings(output_of({"ssh", "-G", "--", host}).value_or(""));
  for (std::string key, value; settings >> key && std::getline(settings >> std::ws, value);) {
    if (key == "hostname" && value != host) return detail::route_to(value);
  }
  return std::nullopt;
}

}  // namespace roundel::launcher
