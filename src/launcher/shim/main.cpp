#include <iostream>

#include "launcher/shim/roles.hpp"

int main(int argc, char** argv) {
  using namespace roundel::launcher;
  std::signal(SIGPIPE, SIG_IGN);
  try {
    const Words arguments(argv + 1, argv + argc);
    if (arguments == Words{"rank"}) return supervise_rank();
    if (arguments == Words{"host"}) return keep_host();
    if (arguments.size() == 3 && arguments[0] == "--keep-memory")
      return keep_memory(arguments[1], Time(std::stoll(arguments[2])));
    return reach_host(arguments);
  } catch (const std::exception& error) {
    std::cerr << "roundel-shim: " << error.what() << '\n';
    return 1;
  }
}
