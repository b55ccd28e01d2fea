// The kernel that packs, thread by thread on the host. Its tensors are exactly sized, so that
// AddressSanitizer sees a vector that reaches past their end.

#include <cmath>
#include <cstring>

#include "nccl/kernels/move_kernel.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using namespace nccl;

void move(const Conversion& conversion, const std::vector<std::pair<Tensor, Tensor>>& pairs) {
  SmallMove arguments;
  arguments.conversion = conversion;
  unsigned blocks = 0;
  for (const auto& [from, to] : pairs) {
    const auto count = static_cast<std::uint32_t>(count_of(from));
    arguments.copy_ranges[arguments.count++] = {static_cast<std::byte*>(from.data),
                                                static_cast<std::byte*>(to.data), count, blocks};
    blocks += blocks_for(count, unit_length(size_of(from.dtype), size_of(to.dtype)));
  }
  for (unsigned block = 0; block < blocks; ++block) {
    for (unsigned thread = 0; thread < kThreads; ++thread) run_thread(arguments, block, thread);
  }
}

void check_every_alignment(const Conversion& conversion, const Values& given,
                           const Values& expected) {
  constexpr Number kUntouched = 111;
  for (std::int64_t skip_from = 0; skip_from * size_of(conversion.from) < 16; ++skip_from) {
    for (std::int64_t skip_to = 0; skip_to * size_of(conversion.to) < 16; ++skip_to) {
      std::vector<std::pair<Tensor, Tensor>> pairs;
      std::vector<Tensor> wholes;
      for (const std::int64_t count : {1, 15, 16, 33, 47, 64, skip_to == 1 ? 33'001 : 130, 2}) {
        const Tensor from = make_tensor(conversion.from, {skip_from + count}, 0);
        const Tensor to = make_tensor(conversion.to, {skip_to + count + 1}, kUntouched);
        pairs.emplace_back(fill(part_of(from, skip_from, count), given),
                           part_of(to, skip_to, count));
        wholes.insert(wholes.end(), {from, to});
      }
      move(conversion, pairs);
      for (std::size_t index = 1; index < wholes.size(); index += 2) {
        const std::size_t last = count_of(wholes[index]) - 1;
        ASSERT_TRUE(holds(wholes[index],
                          [&](std::size_t at) {
                            return std::cmp_less(at, skip_to) || at == last
                                       ? kUntouched
                                       : expected(at - skip_to);
                          }))
            << "from " << to_string(conversion.from) << " at " << skip_from << " to " << skip_to;
      }
    }
  }
}

TEST(MoveKernel, CopiesBytesAtEveryAlignment) { check_every_alignment({}, noise(1), noise(1)); }

TEST(MoveKernel, ScalesAndCastsAtEveryAlignment) {
  const double weight = 0.25;
  for (const DType from : kFloats) {
    for (const DType to : kFloats) {
      if (from != to && (size_of(from) == 2) == (size_of(to) == 2)) continue;
      const Values given = [&](std::size_t i) { return as(from, scramble(2, i) % 99991 / 16.0); };
      check_every_alignment({from, to, 2, 4, &weight}, given,
                            [&](std::size_t i) { return given(i) / 2; });
    }
  }
}

TEST(MoveKernel, RoundsOnceToNearestEven) {
  const std::vector<Number> values{1 + 0x1p-11L,
                                   1 + 0x3p-11L,
                                   1 + 0x1p-8L,
                                   1 + 0x3p-8L,
                                   1 + 0x1p-11L + 0x1p-40L,
                                   1 + 0x1p-8L + 0x1p-40L,
                                   65520,
                                   0x1p-25L,
                                   0x3p-25L,
                                   INFINITY,
                                   NAN};
  for (const DType from : {DType::Float32, DType::Float64}) {
    for (const DType to : {DType::Float16, DType::BFloat16}) {
      const Values given = [&](std::size_t i) { return as(from, values[i % values.size()]); };
      check_every_alignment({from, to}, given, given);
    }
  }
}

TEST(MoveKernel, DividesInPlaceWithoutBias) {
  const Tensor tensor = make_tensor(DType::BFloat16, {85}, [](std::size_t i) { return 3 * i; });
  move({DType::BFloat16, DType::BFloat16, 3}, {{tensor, tensor}});
  EXPECT_TRUE(holds(tensor, [](std::size_t i) { return i; }));
}

}  // namespace
}  // namespace roundel::test
