#include <fcntl.h>
#include <unistd.h>

#include <iostream>

#include "launcher/cli/about.hpp"
#include "launcher/job/caller.hpp"
#include "launcher/launch.hpp"
#include "roundel/error.hpp"

int main(int argc, char** argv) {
  using namespace roundel::launcher;
  // Fill any closed standard stream, or a pipe would later get its descriptor number.
  for (int stream = 0; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  try {
    const Options options = parse_options({argv + 1, argv + argc});
    switch (options.action) {
      case Options::Action::Help: std::cout << usage(); return 0;
      case Options::Action::Version: std::cout << ROUNDEL_VERSION << '\n'; return 0;
      case Options::Action::CheckBuild: std::cout << describe_build(); return 0;
      default: return launch(options);
    }
  } catch (const roundel::Error& error) {
    const bool usage = error.code() == roundel::ErrorCode::InvalidArgument;
    if (write_for_caller(usage ? "usage_error" : "root_cause", error.what())) return 1;
    std::cerr << "roundelrun: " << error.what() << (usage ? "\nTry 'roundelrun --help'.\n" : "\n");
    return usage ? 2 : kCannotRun;
  } catch (const std::exception& error) {
    std::cerr << "roundelrun: " << error.what() << '\n';
    return 1;
  }
}
