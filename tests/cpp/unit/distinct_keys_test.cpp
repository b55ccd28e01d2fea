#include "sparse/table/distinct_keys.hpp"

#include <algorithm>
#include <map>
#include <random>

#include <gtest/gtest.h>

namespace roundel::test {
namespace {

using namespace sparse::detail;

TEST(DistinctKeys, AreNumberedAsTheyFirstCome) {
  constexpr std::int64_t kPadding = 0;
  std::vector<std::int64_t> order{INT64_MIN, -1, INT64_MAX};
  std::map<std::int64_t, KeyNumber> expected{{INT64_MIN, 0}, {-1, 1}, {INT64_MAX, 2}};
  DistinctKeys keys(order);
  std::mt19937_64 random(order.size());
  // The table grows at some of these, and stays at others.
  for (const std::size_t count : {0, 1, 2, 50, 3, 4000, 100, 0, 30'000}) {
    std::vector<std::int64_t> ids(count);
    for (std::int64_t& id : ids) id = static_cast<std::int64_t>(random() % (count + 3)) - 2;
    const std::vector<KeyNumber> numbers = keys.enter(ids, kPadding);
    ASSERT_EQ(numbers.size(), count);
    for (std::size_t at = 0; at < count; ++at) {
      if (ids[at] != kPadding && expected.try_emplace(ids[at], order.size()).second)
        order.push_back(ids[at]);
      ASSERT_EQ(numbers[at], ids[at] == kPadding ? kNoKey : expected[ids[at]]);
    }
    ASSERT_TRUE(std::ranges::equal(keys.all(), order));
  }
}

}  // namespace
}  // namespace roundel::test
