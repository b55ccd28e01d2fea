#include "transport/shm/arena.hpp"

#include <cstring>
#include <random>

#include "support/job.hpp"
#include "util/byte_count.hpp"

namespace roundel::detail {
namespace {

std::shared_ptr<Arena> make_arena(std::size_t size) {
  return std::make_shared<Arena>(SharedMemory::create("test", size));
}

TEST(Arena, NeverOverlapsBlocksAndMergesWhatIsFreed) {
  const auto arena = make_arena(8 * kMiB);
  struct Block {
    std::shared_ptr<void> memory;
    std::string contents;
  };
  std::vector<Block> blocks(64);
  std::mt19937 random(1);  // NOLINT(cert-*): repeatable on purpose
  for (int step = 0; step < 5000; ++step) {
    Block& block = blocks[random() % blocks.size()];
    if (block.memory) {
      ASSERT_EQ(std::memcmp(block.memory.get(), block.contents.data(), block.contents.size()), 0);
    }
    block.contents.assign(random() % 20'000, static_cast<char>(step));
    block.memory = arena->allocate(block.contents.size());
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(block.memory.get()) % 64, 0);
    ASSERT_TRUE(arena->contains(block.memory.get(), block.contents.size()));
    std::memcpy(block.memory.get(), block.contents.data(), block.contents.size());
  }
  blocks.clear();
  EXPECT_NO_THROW(arena->allocate(8 * kMiB));
}

TEST(Arena, SaysWhenItIsFull) {
  const auto arena = make_arena(kMiB);
  const auto block = arena->allocate(kMiB - 64);
  EXPECT_THAT([&] { arena->allocate(65); }, test::throws(ErrorCode::OutOfMemory, "1 MiB"));
  EXPECT_FALSE(arena->contains(block.get(), kMiB + 1));
  EXPECT_FALSE(arena->contains(&block, 1));
}

TEST(Arena, GivesPagesBackOnlyAfterAWholePeriodUnused) {
  const auto arena = make_arena(64 * kMiB);
  const auto kept = arena->allocate(100);
  std::memset(kept.get(), 7, 100);
  arena->allocate(30 * kMiB);
  arena->trim();
  EXPECT_EQ(arena->committed(), 32 * kMiB);
  arena->trim();
  EXPECT_EQ(arena->committed(), 2 * kMiB);
  EXPECT_EQ(static_cast<char*>(kept.get())[99], 7);
}

TEST(SharedMemory, OpensOnlyTheMemoryThatAnAddressMeans) {
  const auto memory = SharedMemory::create("test", 4096);
  SharedMemory::Address address = memory->address();
  memory->data()[5] = std::byte{9};
  EXPECT_EQ(SharedMemory::open(address)->data()[5], std::byte{9});
  ++address.inode;
  EXPECT_THAT([&] { SharedMemory::open(address); }, test::throws(ErrorCode::System, "cannot open"));
}

}  // namespace
}  // namespace roundel::detail
