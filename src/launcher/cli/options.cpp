// Boost's parser is not used here: it has no one-dash long flags, and cannot stop at the command.

#include "launcher/cli/options.hpp"

#include <fcntl.h>

#include <algorithm>
#include <functional>
#include <iomanip>
#include <map>
#include <sstream>

#include <boost/algorithm/string.hpp>

#include "launcher/cli/config_file.hpp"
#include "launcher/cli/hosts.hpp"
#include "launcher/cli/parse.hpp"
#include "launcher/cli/scheduler.hpp"
#include "os/interfaces.hpp"
#include "util/fail.hpp"
#include "util/paths.hpp"

namespace roundel::launcher {
namespace {

using detail::refuse;
using Argument = const std::string&;
using Action = Options::Action;

constexpr int kMaxPort = 65535;
constexpr int kMaxResets = 1000000;

Time parse_seconds(std::string_view flag, Argument text, double least = 0, double most = 86400) {
  const double seconds = parse_number<double>(text).value_or(-1);
  if (!(seconds >= least && seconds <= most))
    refuse("{} must be seconds from {} to {}, not {}", flag, least, most, in_quotes(text));
  return Time(static_cast<Time::rep>(seconds * 1e9));
}

class Parser {
 public:
  Parser() {
    add_job_flags();
    add_host_flags();
    add_elastic_flags();
    add_env_flags();
    add_flags_without_effect();
  }

  Options parse(const Words& arguments) {
    auto word = arguments.begin();
    while (word != arguments.end() && word->starts_with('-')) {
      if (*word == "--") {
        ++word;
        break;
      }
      word = take_flag(word, arguments.end());
    }
    options_.command.assign(word, arguments.end());
    if (options_.action == Action::Run || options_.action == Action::DryRun) conclude();
    return options_;
  }

 private:
  struct Flag {
    int values;
    std::function<void(Argument)> take;
  };

  void add(const Words& names, int values, const std::function<void(Argument)>& take) {
    for (Argument name : names) flags_[name] = {values, take};
  }
  template <class T>
  void add_switch(const Words& names, T& target, T value) {
    add(names, 0, [&target, value](Argument) { target = value; });
  }
  void add_text(const Words& names, std::string& target) {
    add(names, 1, [&target](Argument text) { target = text; });
  }

  void add_path(const Words& names, std::string& target) {
    add(names, 1, [&target](Argument text) { target = detail::local_path(text); });
  }

  void add_job_flags() {
    add({"-np", "--num-proc"}, 1,
        [this](Argument text) { ranks_ = parse_count("-np", text, kMaxRanks); });
    add_switch({"-h", "--help"}, options_.action, Action::Help);
    add_switch({"-v", "--version"}, options_.action, Action::Version);
    add_switch({"-cb", "--check-build"}, options_.action, Action::CheckBuild);
    add({"--dry-run"}, 0,
        [this](Argument) { options_.action = std::max(options_.action, Action::DryRun); });
    add_switch({"--verbose"}, options_.verbose, true);
    add_switch({"--as-horovod"}, options_.as_horovod, true);
    add_switch({"--no-prefix"}, options_.output.prefix, false);
    add_switch({"-prefix-timestamp", "--prefix-output-with-timestamp"}, options_.output.timestamp,
               true);
    add_switch({"--summary"}, options_.output.summary, true);
    add_path({"--output-filename"}, options_.output.directory);
    add_path({"--config-file"}, config_file_);
    add({"--grace-period"}, 1,
        [this](Argument text) { options_.grace_period = parse_seconds("--grace-period", text); });
  }

  void add_elastic_flags() {
    ElasticOptions& elastic = options_.elastic;
    const auto add_count = [&](const Words& names, int& target) {
      add(names, 1, [&target, name = names.front()](Argument text) {
        target = parse_count(name, text, kMaxRanks);
      });
    };
    add_count({"--min-np", "--min-num-proc"}, elastic.fewest_ranks);
    add_count({"--max-np", "--max-num-proc"}, elastic.most_ranks);
    add_count({"--slots-per-host"}, elastic.slots_per_host);
    add({"--reset-limit"}, 1, [&](Argument text) {
      elastic.reset_limit =
          text == "0" ? 0 : parse_count("--reset-limit, unless it is 0,", text, kMaxResets);
    });
    add({"--host-discovery-script"}, 1,
        [&](Argument text) { elastic.discovery = discovery_command(text); });
    add({"--state-dir"}, 1, [&](Argument text) {
      elastic.state_dir = std::filesystem::absolute(detail::local_path(text));
    });
    add_text({"--job-name"}, elastic.job_name);
    add({"--blacklist-cooldown-range"}, 2, [&](Argument text) {
      elastic.min_cooldown = elastic.max_cooldown;  // The callback runs once per value.
      elastic.max_cooldown = parse_seconds("--blacklist-cooldown-range", text, 1);
    });
  }

  void add_host_flags() {
    add_text({"-H", "--hosts"}, host_list_);
    add_path({"-hostfile", "--hostfile"}, hostfile_);
    add_path({"-i", "--ssh-identity-file"}, identity_);
    add({"-p", "--ssh-port"}, 1,
        [this](Argument text) { port_ = parse_count("--ssh-port", text, kMaxPort); });
    add_switch({"--tcp"}, options_.tcp_only, true);
    add({"--network-interface", "--network-interfaces"}, 1, [this](Argument text) {
      Words choices;
      for (Argument choice : boost::split(choices, text, boost::is_any_of(","))) {
        detail::check_interface_choice(options_.interfaces.emplace_back(boost::trim_copy(choice)));
      }
    });
    add({"--mpi-args", "--binding-args"}, 1, [this](Argument text) {
      for (Argument word : split_words("--mpi-args", text)) options_.mpi_arguments.push_back(word);
    });
  }

  void add_env_flags() {
    for (const EnvFlag& env_flag : env_flags()) {
      const std::string name = fmt::format("--{}", env_flag.flag);
      const auto set = [this, &env_flag, name](Argument text) {
        options_.settings[std::string(env_flag.variable)] = env_flag.value_for(name, text);
      };
      if (env_flag.is_switch()) {
        add({name}, 0, [set](Argument) { set("true"); });
        add({fmt::format("--no-{}", env_flag.flag)}, 0, [set](Argument) { set("false"); });
      } else {
        add({name}, 1, set);
      }
    }
  }

  void add_flags_without_effect() {
    add({"--mpi", "--gloo", "--jsrun", "--disable-cache"}, 0, [](Argument) {});
  }

  Words::const_iterator take_flag(Words::const_iterator word, Words::const_iterator end) {
    std::size_t name_end = word->find('=');
    std::size_t value_start = name_end + 1;
    // Only -p and -H take an attached value, as in "-p2222". Others are likely misspelt flags.
    if (!flags_.contains(word->substr(0, name_end)) && word->size() > 2 &&
        ((word->starts_with("-p") && std::isdigit((*word)[2]) != 0) || word->starts_with("-H"))) {
      name_end = value_start = 2;
    }
    const std::string name = word->substr(0, name_end);
    const auto found = flags_.find(name);
    if (found == flags_.end()) refuse_flag(name);
    const auto& [values, take] = found->second;
    const bool attached = name_end != std::string::npos;
    if (attached && values != 1) refuse("{} takes no value after '='", name);

    const auto last = word + (attached ? 0 : std::min<std::ptrdiff_t>(values, end - word));
    if (last == end ||
        (!attached && values > 0 && !name.ends_with("-args") && flags_.contains(*last))) {
      refuse("{} needs {}", name, values == 1 ? "a value" : "two values");
    }
    const std::string value = attached ? word->substr(value_start) : *last;
    const bool may_be_empty = name.ends_with("-args") || name == "--timeline-filename";
    if (value.empty() && !may_be_empty) refuse("the value of {} is empty", name);
    if (values == 2) take(*(last - 1));
    take(value);
    return last + 1;
  }

  [[noreturn]] void refuse_flag(Argument name) const {
    if (name == "-x") refuse("-x is not needed: the ranks get all variables that are set here");
    Words known;
    for (const auto& [other, flag] : flags_) known.push_back(other);
    refuse("{} is not an option{}", in_quotes(name),
           suggestion(name, name == "-n" ? Words{"-np"} : known));
  }

  [[nodiscard]] FoundHosts listed_hosts() const {
    if (!host_list_.empty()) return {parse_host_list(host_list_), "--hosts"};
    if (!hostfile_.empty()) return {read_hostfile(hostfile_), hostfile_};
    if (options_.elastic.discovery.empty()) return find_hosts(ranks_);
    return {{{"localhost", ranks_}}, "--host-discovery-script"};
  }

  void conclude() {
    if (ranks_ == 0) refuse("-np N is missing: say how many ranks to start");
    if (options_.command.empty()) refuse("the command to run is missing");
    if (!host_list_.empty() && !hostfile_.empty()) refuse("give --hosts or --hostfile, not both");
    const auto [hosts, source] = listed_hosts();
    options_.hosts_source = source;
    options_.hosts = fill(hosts, ranks_);
    if (options_.elastic.is_on()) conclude_elastic(hosts);
    // merge() keeps existing entries, so flags override the config file.
    if (!config_file_.empty()) options_.settings.merge(read_config_file(config_file_));

    if (port_ != 0) options_.ssh_options = {"-p", std::to_string(port_)};
    if (identity_.empty()) return;
    try {
      Descriptor::open(identity_, O_RDONLY);
    } catch (const Error& error) {
      refuse("--ssh-identity-file: {}", error.what());
    }
    // ssh expands "%" in the path, and `-i` has no way to escape it.
    std::ostringstream option;
    option << "IdentityFile="
           << std::quoted(boost::replace_all_copy(std::filesystem::absolute(identity_).string(),
                                                  "%", "%%"));
    options_.ssh_options.insert(options_.ssh_options.end(), {"-o", option.str()});
  }

  void conclude_elastic(const std::vector<HostInfo>& hosts) {
    ElasticOptions& elastic = options_.elastic;
    elastic.conclude(ranks_);
    if (!elastic.discovery.empty() && !(host_list_.empty() && hostfile_.empty()))
      refuse("give --host-discovery-script or a list of hosts, not both");
    options_.hosts = elastic.discovery.empty() ? hosts : std::vector<HostInfo>{};
    for (Argument timeout :
         {variable("HOROVOD_ELASTIC_TIMEOUT"), variable("ROUNDEL_ELASTIC_TIMEOUT"),
          options_.settings["ELASTIC_TIMEOUT"]}) {
      if (!timeout.empty()) elastic.timeout = parse_seconds("--elastic-timeout", timeout, 0, 1e9);
    }
    options_.settings.erase("ELASTIC_TIMEOUT");
  }

  std::map<std::string, Flag> flags_;
  Options options_;
  int ranks_ = 0;
  int port_ = 0;
  std::string host_list_;
  std::string hostfile_;
  std::string config_file_;
  std::string identity_;
};

}  // namespace

Options parse_options(const Words& arguments) { return Parser().parse(arguments); }

}  // namespace roundel::launcher
