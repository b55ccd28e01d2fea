#pragma once

#include <optional>
#include <string>
#include <vector>

namespace roundel::launcher {

struct Options {
  int ranks = 0;
  bool as_horovod = false;
  std::vector<std::string> command;
};

/// Gives nothing after answering --help or --version. Throws an Error on a bad command line.
std::optional<Options> parse_options(const std::vector<std::string>& arguments);

}  // namespace roundel::launcher
