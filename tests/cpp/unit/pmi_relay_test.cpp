#include "transport/bootstrap/pmi_relay.hpp"

#include <unistd.h>

#include <gtest/gtest.h>

namespace roundel::detail {
namespace {

constexpr Time kDeadline = std::chrono::seconds(20);

bool ends_mpis_wait_when_the_store_closes() {
  auto [relays_end, stores_end] = socket_pair();
  Connection store(std::move(stores_end));
  Connection mpi{Descriptor(start_pmi_relay(Connection(std::move(relays_end))))};
  mpi_has_started();
  mpi.send("cmd=finalize\n");
  await({store.descriptor()}, kDeadline);
  store.close();
  await({mpi.descriptor()}, kDeadline);
  return !mpi.next_line() && !mpi.is_open() && lost_rank() == 0;
}

// In a process of its own, since the relay's state is global.
TEST(PmiRelayDeathTest, AStoreThatClosesEndsTheWaitForItsReply) {
  EXPECT_EXIT(_exit(ends_mpis_wait_when_the_store_closes() ? 0 : 1), testing::ExitedWithCode(0),
              "");
}

}  // namespace
}  // namespace roundel::detail
