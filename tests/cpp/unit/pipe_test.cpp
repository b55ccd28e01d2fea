#include "transport/shm/pipe.hpp"

#include <deque>
#include <memory>
#include <random>

#include <gtest/gtest.h>

namespace roundel::detail {
namespace {

TEST(SharedPipe, DeliversMessagesOfAnyLengthWholeAndInOrder) {
  const auto pipe = std::make_unique<SharedPipe>();
  PipeWriter writer(*pipe);
  PipeReader reader(*pipe);
  std::deque<std::string> under_way;
  std::mt19937 random(1);  // NOLINT(cert-*): repeatable on purpose

  const auto read = [&] {
    if (reader.fill()) reader.acknowledge();
    for (std::string_view message; reader.next(message); under_way.pop_front()) {
      ASSERT_FALSE(under_way.empty());
      ASSERT_EQ(message, under_way.front());
    }
  };
  for (int step = 0; step < 2000; ++step) {
    std::string& message = under_way.emplace_back(random() % (step % 100 == 0 ? 200'000 : 500), 0);
    for (char& letter : message) letter = static_cast<char>(random());
    writer.queue(message);
    writer.flush();
    if (random() % 20 == 0) read();
  }
  do {
    read();
  } while (writer.flush());
  EXPECT_TRUE(writer.flushed());
  EXPECT_TRUE(under_way.empty());
}

}  // namespace
}  // namespace roundel::detail
