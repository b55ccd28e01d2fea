// Runs the suites as one rank of a real job. The arguments give the number of ranks on each host.

#include <string>
#include <vector>

#include "roundel/roundel.hpp"
#include "support/job.hpp"

namespace roundel::test {
namespace {

Job launched_job{"launched", {}};

}  // namespace

void Conformance::run(const std::function<void(const Engine&)>& body) {
  const Engine engine(init());
  SCOPED_TRACE(testing::Message() << "rank " << engine.rank());
  body(engine);
  engine.barrier({"end of test"}).wait();
}

// GoogleTest evaluates the values in InitGoogleTest(), after main() has read the arguments.
INSTANTIATE_TEST_SUITE_P(Mpi, Conformance, testing::Values(launched_job),
                         testing::PrintToStringParamName());

}  // namespace roundel::test

int main(int argc, char** argv) {
  std::vector<int>& hosts = roundel::test::launched_job.hosts;
  for (int host = 0; host + 1 < argc && argv[host + 1][0] != '-'; ++host) {
    hosts.insert(hosts.end(), std::stoul(argv[host + 1]), host);
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
