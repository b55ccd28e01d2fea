#include "launcher/options.hpp"

#include <iostream>

#include <boost/program_options.hpp>

#include "core/fail.hpp"

namespace roundel::launcher {
namespace {

namespace po = boost::program_options;
using detail::refuse;

constexpr const char* kUsage = R"(usage: roundelrun -np N [OPTION ...] COMMAND [ARGUMENT ...]

Runs N copies of COMMAND on this machine as the ranks of one job, for example:

  roundelrun -np 2 python train.py --epochs 5

options:
  -np N, --num-proc N   the number of ranks
  --as-horovod          make `import horovod` give Roundel in the ranks' Python
  -v, --version         print the version
  -h, --help            print this text
)";

/// Reads Horovod's one-dash `-np`, and hands all from the first word on to the command untouched.
std::vector<po::option> parse_special(std::vector<std::string>& rest) {
  std::string& word = rest.front();
  if (word == "-np" || word.starts_with("-np=")) {
    word.replace(0, 3, "--num-proc");
    return {};
  }
  if (word.starts_with('-') && word != "--") return {};
  const po::option command("command", {rest.begin() + (word == "--" ? 1 : 0), rest.end()});
  rest.clear();
  return {command};
}

}  // namespace

std::optional<Options> parse_options(const std::vector<std::string>& arguments) {
  Options options;
  po::options_description known;
  known.add_options()                                       //
      ("num-proc", po::value(&options.ranks))               //
      ("as-horovod", po::bool_switch(&options.as_horovod))  //
      ("version,v", "")                                     //
      ("help,h", "")                                        //
      ("command", po::value(&options.command)->multitoken()->zero_tokens());
  po::variables_map given;
  try {
    const int style = po::command_line_style::unix_style ^ po::command_line_style::allow_guessing;
    po::command_line_parser parser(arguments);
    po::store(parser.options(known).style(style).extra_style_parser(parse_special).run(), given);
    po::notify(given);
  } catch (const po::error& error) {
    refuse("{}", error.what());
  }

  if (given.contains("help")) {
    std::cout << kUsage;
    return std::nullopt;
  }
  if (given.contains("version")) {
    std::cout << ROUNDEL_VERSION << '\n';
    return std::nullopt;
  }
  if (!given.contains("num-proc")) refuse("-np N is missing: say how many ranks to start");
  if (options.ranks < 1) refuse("-np {} is not valid: a job needs at least 1 rank", options.ranks);
  if (options.command.empty()) refuse("the command to run is missing");
  return options;
}

}  // namespace roundel::launcher
