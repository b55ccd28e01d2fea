#include "launcher/elastic/discovery.hpp"

#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>

#include "launcher/cli/hosts.hpp"
#include "launcher/cli/parse.hpp"
#include "launcher/process/ssh.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {

using namespace std::chrono_literals;
using detail::refuse;

std::optional<std::vector<HostInfo>> Discovery::poll(Time now) {
  try {
    auto hosts = advance(now);
    if (hosts) warning_.clear();
    return hosts;
  } catch (const Error& error) {
    end_script();
    next_start_ = now + 1s;
    if (std::exchange(warning_, error.what()) != error.what()) {
      console_->say(fmt::format(
          "warning: the hosts stay as they are, since the discovery script {}", warning_));
    }
    return std::nullopt;
  }
}

std::optional<std::vector<HostInfo>> Discovery::advance(Time now) {
  if (script_ == 0) {
    if (now < next_start_) return std::nullopt;
    const Descriptor nothing = Descriptor::open("/dev/null", O_RDONLY);
    Pipe output;
    Pipe errors;
    try {
      script_ = spawn(options_->discovery,
                      {nothing.number(), output.writer.number(), errors.writer.number(), -1, true});
    } catch (const Error& error) {
      refuse("does not start: {}", error.what());
    }
    stdout_ = std::move(output.reader);
    stderr_ = std::move(errors.reader);
    output_ = errors_ = "";
    started_ = now;
  }
  // Leave the script unreaped, so that its process group id cannot be reused.
  siginfo_t ended{};
  waitid(P_PID, script_, &ended, WEXITED | WNOHANG | WNOWAIT);
  for (const auto& [pipe, text] : {std::pair{&stdout_, &output_}, {&stderr_, &errors_}}) {
    for (std::string piece; !(piece = pipe->read_some()).empty();) {
      if (text->append(piece).size() > kMaxHostfileSize)
        refuse("prints more than {} bytes", kMaxHostfileSize);
    }
  }
  if (ended.si_pid == 0) {
    if (timeout_ > 0s && now - started_ > timeout_)
      refuse("has not ended within {} (--start-timeout)", detail::format_time(timeout_));
    return std::nullopt;
  }
  end_script();
  next_start_ = started_ + 1s;
  if (ended.si_code != CLD_EXITED) refuse("was killed by signal {}", ended.si_status);
  if (ended.si_status != 0) {
    refuse("exited with status {}{}", ended.si_status,
           errors_.empty() ? "" : ": " + in_quotes(last_line_of(errors_)));
  }
  return read_hosts();
}

std::vector<HostInfo> Discovery::read_hosts() {
  std::vector<HostInfo> hosts;
  try {
    hosts = parse_discovered(output_, options_->slots_per_host);
  } catch (const Error& error) {
    refuse("printed what is not a list of hosts: {}", error.what());
  }
  // Check that each host resolves, since a stray word such as "error" also parses as a host name.
  const auto exists = [](const HostInfo& host) { return route_for_ssh(host.name).has_value(); };
  if (hosts != accepted_ && !hosts.empty() && std::ranges::none_of(hosts, exists))
    refuse("printed no host that this machine knows, but {}", in_quotes(hosts.front().name));
  return accepted_ = hosts;
}

void Discovery::end_script() {
  if (script_ == 0) return;
  kill(-script_, SIGKILL);
  waitpid(std::exchange(script_, 0), nullptr, 0);
}

}  // namespace roundel::launcher
