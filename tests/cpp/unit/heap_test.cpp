#include "util/heap.hpp"

#include <cstring>
#include <utility>

#include <gtest/gtest.h>

#include "util/byte_count.hpp"

namespace roundel::detail {
namespace {

TEST(Heap, KeepsALargeBlocksPagesForOneOfNearlyItsSize) {
  constexpr std::size_t kBytes = 8 * kMiB;
  std::memset(allocate_on_heap(kBytes).get(), 1, kBytes);
  const std::shared_ptr<void> second = allocate_on_heap(kBytes + 100);
  EXPECT_EQ(static_cast<const char*>(second.get())[kBytes - 1], 1);
  EXPECT_NE(allocate_on_heap(kBytes), second);
}

TEST(Heap, GivesBackAKeptBlockThatNothingHasUsedForAPeriod) {
  constexpr std::size_t kBytes = 40 * kMiB;  // malloc maps a block this large afresh.
  const auto takes_the_mark = [] {
    const std::shared_ptr<void> block = allocate_on_heap(kBytes, kBytes);
    return std::exchange(static_cast<char*>(block.get())[kBytes - 1], 1) == 1;
  };
  takes_the_mark();
  trim_heap();
  EXPECT_TRUE(takes_the_mark());
  trim_heap();
  trim_heap();
  EXPECT_FALSE(takes_the_mark());
}

}  // namespace
}  // namespace roundel::detail
