#include "support/thread_job.hpp"

#include <latch>
#include <thread>

#include "support/job.hpp"
#include "transport/in_process/in_process_transport.hpp"

namespace roundel::test {

void ThreadJob::run(const std::function<void(const Engine&, detail::Runtime&)>& body) const {
  auto transports = detail::in_process_transports(detail::Layout(hosts));
  std::latch returned(std::ssize(hosts));
  std::vector<std::jthread> threads;
  threads.reserve(hosts.size());
  for (int rank = 0; rank < std::ssize(hosts); ++rank) {
    threads.emplace_back([&, rank] {
      SCOPED_TRACE(testing::Message() << "rank " << rank);
      const auto runtime =
          std::make_shared<detail::Runtime>(wrap(std::move(transports[rank])), config(rank));
      try {
        body(Engine(roundel::Engine(runtime)), *runtime);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
        runtime->shut_down();
      }
      returned.arrive_and_wait();
    });
  }
}

void Conformance::run(const std::function<void(const Engine&)>& body) {
  ThreadJob{GetParam().hosts, [](int) { return detail::Config::from_environment(); }}.run(body);
}

// The last job has a host with more ranks than the tree's fan-out.
INSTANTIATE_TEST_SUITE_P(Threads, Conformance,
                         testing::Values(Job{"hosts_1", {0}}, Job{"hosts_2", {0, 0}},
                                         Job{"hosts_3", {0, 0, 0}}, Job{"hosts_5", {0, 0, 0, 0, 0}},
                                         Job{"hosts_1_1", {0, 1}}, Job{"hosts_1_1_1", {0, 1, 2}},
                                         Job{"hosts_2_2", {0, 0, 1, 1}},
                                         Job{"hosts_2_2_1", {0, 0, 1, 1, 2}},
                                         Job{"hosts_3_2_interleaved", {0, 1, 0, 1, 0}},
                                         Job{"hosts_1_1_1_1_1", {0, 1, 2, 3, 4}},
                                         Job{"hosts_10_1", {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}}),
                         testing::PrintToStringParamName());

}  // namespace roundel::test
