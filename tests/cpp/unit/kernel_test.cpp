#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include <gtest/gtest.h>

#include "kernels/copy.hpp"
#include "kernels/reducer.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using namespace detail;

Tensor random_bits(DType dtype, std::int64_t count, int seed) {
  Tensor tensor = make_tensor(dtype, {count}, 0);
  fill({tensor.data, DType::UInt8, {static_cast<std::int64_t>(byte_size(tensor))}},
       [&](std::size_t index) -> Number { return scramble(seed, index) % 256; });
  return tensor;
}

Tensor apply(Kernel kernel, const std::vector<Tensor>& inputs, Scales scales) {
  Tensor output = make_tensor(inputs.front().dtype, inputs.front().shape, 0);
  std::vector<const std::byte*> sources;
  sources.reserve(inputs.size());
  for (const Tensor& input : inputs) sources.push_back(static_cast<std::byte*>(input.data));
  auto* target = static_cast<std::byte*>(output.data);
  kernel({sources.data(), sources.size(), &target, 1, count_of(output), scales});
  return output;
}

// Random bits include NaNs with payloads, infinities and subnormals.
TEST(Kernels, GiveTheSameBitsOnEveryInstructionSet) {
  for (int code = 1; code <= static_cast<int>(DType::Float64); ++code) {
    const auto dtype = static_cast<DType>(code);
    for (const std::int64_t count : {1, 15, 17, 255, 5003}) {
      const std::vector inputs{random_bits(dtype, count, 1), random_bits(dtype, count, 2),
                               random_bits(dtype, count, 3)};
      for (const ReduceOp op : kOps) {
        const Scales scales{0.3, 1.7, 3};
        const Tensor expected = apply(baseline::simd_kernel(dtype, op), inputs, scales);
        for (const InstructionSet& set : instruction_sets()) {
          const Tensor got = apply(set.kernel(dtype, op), inputs, scales);
          EXPECT_EQ(std::memcmp(got.data, expected.data, byte_size(got)), 0)
              << set.name << ' ' << to_string(dtype) << ' ' << to_string(op) << ' ' << count;
        }
      }
    }
  }
}

TEST(Kernels, SwapBytesAndTouchNoOthers) {
  const auto bytes_of = [](const Tensor& tensor) {
    const auto* first = static_cast<const std::byte*>(tensor.data);
    return std::vector(first, first + byte_size(tensor));
  };
  for (const InstructionSet& set : instruction_sets()) {
    for (const std::int64_t count : {0, 1, 63, 64, 65, 5003}) {
      auto room = bytes_of(random_bits(DType::UInt8, count + 2, 1));
      auto leaving = bytes_of(random_bits(DType::UInt8, count + 2, 2));
      const auto coming = bytes_of(random_bits(DType::UInt8, count + 2, 3));
      auto expected_room = room;
      auto expected_leaving = leaving;
      std::copy_n(&room[1], count, &expected_leaving[1]);
      std::copy_n(&coming[1], count, &expected_room[1]);
      set.swap_copy(&room[1], &leaving[1], &coming[1], count);
      EXPECT_EQ(room, expected_room) << set.name << ' ' << count;
      EXPECT_EQ(leaving, expected_leaving) << set.name << ' ' << count;
    }
  }
}

TEST(Kernels, CastToSixteenBitsAndBackByTheDefinition) {
  for (const DType wide : {DType::Float32, DType::Float64}) {
    const Tensor floats = random_bits(DType::Float32, 20'011, 4);
    const Tensor input =
        make_tensor(wide, floats.shape, [&](std::size_t i) { return load(floats, i); });
    for (const DType narrow : {DType::Float16, DType::BFloat16}) {
      for (const InstructionSet& set : instruction_sets()) {
        const Tensor small = make_tensor(narrow, input.shape, 0);
        const Tensor back = make_tensor(wide, input.shape, 0);
        const auto bytes = [](const Tensor& tensor) {
          return static_cast<std::byte*>(tensor.data);
        };
        set.casts(wide, narrow).narrow(bytes(input), bytes(small), count_of(input));
        set.casts(wide, narrow).widen(bytes(small), bytes(back), count_of(input));
        EXPECT_TRUE(holds(back, [&](std::size_t i) { return as(narrow, load(input, i)); }))
            << set.name;
      }
    }
  }
}

// These factors give exact ties, results just beside them, subnormals and overflow.
TEST(Kernels, RoundEverySixteenBitValueToNearestEven) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    const Tensor all = make_tensor(dtype, {1 << 16}, 0);
    fill({all.data, DType::UInt16, all.shape}, [](std::size_t index) { return index; });
    for (const float factor : {1.0F, 1.5F, 0.5F, 0.3F, 1.0004883F, 3e-4F}) {
      const Values expected = [&](std::size_t i) {
        return static_cast<float>(load(all, i)) * factor;
      };
      for (const InstructionSet& set : instruction_sets()) {
        EXPECT_TRUE(
            holds(apply(set.kernel(dtype, ReduceOp::Sum), {all}, {.post = factor}), expected))
            << set.name << " times " << factor;
      }
    }
  }
}

TEST(Kernels, ScaleIntegersTowardZeroAndPastDoublePrecision) {
  const auto scaled = [](Number value, Scales scales) {
    const Kernel kernel = wide_kernel(DType::Int64, ReduceOp::Sum, Stage::Whole);
    return load(apply(kernel, {make_tensor(DType::Int64, {1}, value)}, scales), 0);
  };
  EXPECT_EQ(scaled(-7, {.divisor = 2}), -3);
  EXPECT_EQ(scaled(10, {.post = 0.3}), 3);
  EXPECT_EQ(scaled(0x1p60L + 2, {.pre = 0.5}), 0x1p59L + 1);
  EXPECT_EQ(scaled(0x1p52L + 1, {.post = 3}), 3 * (0x1p52L + 1));
}

TEST(StreamCopy, CopiesExactlyTheRangeAtAnyAlignment) {
  const Tensor source = random_bits(DType::UInt8, 100'100, 1);
  for (const std::size_t bytes : {0, 5, 65'536, 100'003}) {
    for (const std::size_t offset : {0, 3, 16}) {
      const Tensor target = make_tensor(DType::UInt8, source.shape, 0);
      stream_copy(static_cast<char*>(target.data) + offset, static_cast<char*>(source.data) + 1,
                  bytes);
      EXPECT_TRUE(holds(target, [&](std::size_t index) {
        return index >= offset && index < offset + bytes ? load(source, index - offset + 1) : 0;
      }));
    }
  }
}

}  // namespace
}  // namespace roundel::test
