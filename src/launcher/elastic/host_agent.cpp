#include "launcher/elastic/host_agent.hpp"

#include <sys/wait.h>

#include <fmt/format.h>

#include "launcher/process/process_reaper.hpp"
#include "launcher/process/ssh.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostSaid = 1000;
constexpr Time kTimeToCleanUp = 1s;

}  // namespace

HostAgent::HostAgent(const Options& options, const std::string& host, const std::string& token,
                     Timeouts timeouts, Time now)
    : timeouts_(timeouts), started_(now), last_heard_(now) {
  Words command{shim_program(), "--keep-memory", token,
                std::to_string(timeouts.launcher_silence.count())};
  if (const auto route = detail::route_to(host); !route || !route->stays_here)
    command = ssh_command(options.ssh_options, host, command);
  const int answers = answers_.writer.number();
  process_ = spawn(command, {line_.reader.number(), answers, answers, -1, true});
  line_.reader.close();
  answers_.writer.close();
}

HostAgent::~HostAgent() {
  disconnect();
  if (process_ == 0) return;
  const Time end = detail::steady_time() + (is_ready_ ? kTimeToCleanUp : 0s);
  while (!status_of(process_)) {
    if (detail::steady_time() >= end) {
      // This ends ssh. An agent on this host ignores it, and finishes by itself.
      kill(process_, SIGTERM);
      await({}, 20ms);
      status_of(process_);
      return;
    }
    await({}, 2ms);
  }
}

std::optional<std::string> HostAgent::poll(Time now) {
  const std::optional<int> status = status_of(process_);
  for (const char byte : answers_.reader.read_some()) {
    if (byte != kHeartbeat) {
      said_ += byte;
      continue;
    }
    is_ready_ = is_confirmed_ = true;
    last_heard_ = now;
    said_.clear();
  }
  said_.erase(0, std::max(said_.size(), kMostSaid) - kMostSaid);
  if (status) {
    process_ = 0;
    const std::string cause = said_.empty() ? fmt::format("its agent ended with status {}", *status)
                                            : last_line_of(said_);
    return fmt::format("{}: {}", is_ready_ ? "is lost" : "cannot be reached", cause);
  }
  const Time limit = is_ready_ ? timeouts_.silence : timeouts_.start;
  if (limit > 0s && now - last_heard_ > limit) {
    is_ready_ = false;
    return fmt::format("has not answered for {}", detail::format_time(limit));
  }
  if (now - last_sent_ > std::min<Time>(1s, limit > 0s ? limit / 10 : 1s)) {
    send({&kHeartbeat, 1});
    last_sent_ = now;
  }
  return std::nullopt;
}

void HostAgent::probe() {
  is_confirmed_ = false;
  send({&kHeartbeat, 1});
}

void HostAgent::request_exit(int world) { send(fmt::format("{}\n", world)); }

void HostAgent::prepare_to_suspend() const { send({&kSuspended, 1}); }

void HostAgent::send(std::string_view bytes) const {
  if (await({}, 0s, line_.writer.number())) write_all(line_.writer.number(), bytes);
}

}  // namespace roundel::launcher
