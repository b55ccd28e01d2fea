#include <iostream>

#include "launcher/job.hpp"
#include "launcher/options.hpp"
#include "roundel/error.hpp"

int main(int argc, char** argv) {
  using namespace roundel::launcher;
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (!arguments.empty() && arguments.front() == kRankMode) {
      start_rank({arguments.begin() + 1, arguments.end()});
    }
    const auto options = parse_options(arguments);
    return options ? run_job(*options) : 0;
  } catch (const roundel::Error& error) {
    const bool usage = error.code() == roundel::ErrorCode::InvalidArgument;
    std::cerr << "roundelrun: " << error.what() << (usage ? "\nTry 'roundelrun --help'.\n" : "\n");
    return usage ? 2 : 127;
  } catch (const std::exception& error) {
    std::cerr << "roundelrun: " << error.what() << '\n';
    return 1;
  }
}
