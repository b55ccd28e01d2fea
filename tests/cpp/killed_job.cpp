// A job that kills itself while it uses shared memory; killed_job.sh looks at what is left.

#include <sys/stat.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <iostream>

#include "roundel/roundel.hpp"

int main() try {
  const roundel::Engine engine = roundel::init();
  engine.allreduce(engine.empty({1 << 20}, roundel::DType::Int32)).wait();
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const std::string target = std::filesystem::read_symlink(entry);
    struct stat status{};
    if (target.find("roundel-") == std::string::npos || stat(entry.path().c_str(), &status) != 0) {
      continue;
    }
    std::printf("mode %o links %d\n", status.st_mode & 0777, static_cast<int>(status.st_nlink));
    std::fflush(stdout);
  }
  engine.barrier().wait();
  std::raise(SIGKILL);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "not killed: " << error.what() << '\n';
  return 1;
}
