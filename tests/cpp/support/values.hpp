// Expected values, computed without any of the engine's arithmetic.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include <gtest/gtest.h>

#include "roundel/tensor.hpp"

namespace roundel::test {

inline constexpr std::array kFloats{DType::Float16, DType::BFloat16, DType::Float32,
                                    DType::Float64};
inline constexpr std::array kIntegers{DType::Int8,  DType::Int16,  DType::Int32,  DType::Int64,
                                      DType::UInt8, DType::UInt16, DType::UInt32, DType::UInt64};
inline constexpr std::array kOps{ReduceOp::Sum, ReduceOp::Average, ReduceOp::Min, ReduceOp::Max,
                                 ReduceOp::Product};

/// Holds every value of every dtype exactly.
using Number = long double;
using Values = std::function<Number(std::size_t index)>;
using RankValues = std::function<Number(int rank, std::size_t index)>;

bool is_float(DType dtype);
bool is_unsigned(DType dtype);

/// Floats round to nearest even; integers truncate, and wrap.
void store(const Tensor& tensor, std::size_t index, Number value);
Number load(const Tensor& tensor, std::size_t index);
/// The value after a store and a load.
Number as(DType dtype, Number value);

std::size_t count_of(const Tensor& tensor);
Tensor fill(Tensor tensor, const Values& values);
Tensor make_tensor(DType dtype, std::vector<std::int64_t> shape, const Values& values);
Tensor make_tensor(DType dtype, std::vector<std::int64_t> shape, Number value);

/// Whether each element is `as(dtype, expected(index))`.
testing::AssertionResult holds(const Tensor& tensor, const Values& expected);
testing::AssertionResult holds(const Tensor& tensor, Number expected);

Values of_rank(const RankValues& values, int rank);
/// Over the ranks from 0 to `size` - 1.
Values reduced(const RankValues& values, int size, ReduceOp op);
/// Every partial result of these is exact in every float dtype.
RankValues small_values(DType dtype, ReduceOp op);
/// Whole numbers up to 100, from that index of a rank's sequence on.
Values noise(int rank, std::size_t first = 0);

/// A flat view of some elements.
Tensor part_of(const Tensor& tensor, std::int64_t first, std::int64_t count);
bool same_bits(const Tensor& left, const Tensor& right);

/// A repeatable stand-in for a random number.
std::uint64_t scramble(std::uint64_t first, std::uint64_t second);

}  // namespace roundel::test
