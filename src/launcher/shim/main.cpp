#include <iostream>

#include "launcher/shim/roles.hpp"

int main(int argc, char** argv) {
  using namespace roundel::launcher;
  std::signal(SIGPIPE, SIG_IGN);
  try {
    const Words arguments(argv + 1, argv + argc);
    if (arguments == Words{"rank"}) return run_rank_shim();
    if (arguments == Words{"host"}) return run_host_shim();
    if (arguments.size() == 3 && arguments[0] == "--keep-memory")
      return run_host_agent(arguments[1], Time(std::stoll(arguments[2])));
    return run_ssh_shim(arguments);
  } catch (const std::exception& error) {
    std::cerr << "roundel-shim: " << error.what() << '\n';
    return 1;
  }
}
