#include "launcher/process/job_spec.hpp"

#include <algorithm>

#include <boost/describe/class.hpp>
#include <boost/json.hpp>

#include "util/fail.hpp"

namespace roundel::launcher {

BOOST_DESCRIBE_STRUCT(HostInfo, (), (name, slots))
BOOST_DESCRIBE_STRUCT(JobSpec, (),
                      (hosts, command, directory, environment, interfaces, ssh_options,
                       peer_timeout_ns, proxy_command, run_id, master_address, master_port,
                       rendezvous_file, memories, state_dir, world, resets, reset_limit, commits,
                       hands_over))

namespace {

std::string_view take_line(std::string_view& bytes) {
  const std::string_view line = bytes.substr(0, bytes.find('\n'));
  bytes.remove_prefix(std::min(line.size() + 1, bytes.size()));
  return line;
}

}  // namespace

std::string JobSpec::encode() const {
  return fmt::format("{}\n{}\n{}", ROUNDEL_VERSION,
                     boost::json::serialize(boost::json::value_from(*this)), payload);
}

JobSpec JobSpec::decode(std::string_view bytes) {
  if (const std::string_view version = take_line(bytes); version != ROUNDEL_VERSION) {
    detail::fail(ErrorCode::System, "this host has Roundel {}, and the launcher's has {}",
                 ROUNDEL_VERSION, version);
  }
  boost::json::parse_options options;
  options.allow_invalid_utf8 = true;  // Arguments and variables are any bytes.
  auto spec = boost::json::value_to<JobSpec>(boost::json::parse(take_line(bytes), {}, options));
  spec.payload = bytes;
  return spec;
}

JobSpec JobSpec::inherited() {
  const std::string path = variable(kVariable);
  if (path.empty()) detail::refuse("this program is a part of roundelrun, and has no use alone");
  return decode(read_file(path));
}

int JobSpec::size() const { return static_cast<int>(host_of_ranks().size()); }

std::vector<int> JobSpec::host_of_ranks() const {
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(hosts); ++index) {
    indices.insert(indices.end(), hosts[index].slots, index);
  }
  return indices;
}

Time JobSpec::heartbeat_period() const {
  constexpr Time kLongest = std::chrono::seconds(1);
  return peer_timeout_ns == 0 ? kLongest : std::min(kLongest, peer_timeout() / 10);
}

}  // namespace roundel::launcher
