#include <iostream>

#include "launcher/shim/roles.hpp"

int main(int argc, char** argv) {
  using namespace roundel::launcher;
  std::signal(SIGPIPE, SIG_IGN);
  try {
    const Words arguments(argv + 1, argv + argc);
    if (arguments == Words{"rank"}) return supervise_rank();
    if (arguments == Words{"host"}) return keep_host();
    return reach_host(arguments);
  } catch (const std::exception& error) {
    std::cerr << "roundel-shim: " << error.what() << '\n';
    return 1;
  }
}
