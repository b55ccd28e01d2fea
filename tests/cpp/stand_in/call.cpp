#include "stand_in/call.hpp"

#include <cmath>
#include <cstring>
#include <map>

#include <fmt/format.h>

#include "nccl/kernels/numbers.hpp"

namespace stand_in {
namespace {

using roundel::DType;

DType dtype_of(ncclDataType_t type) {
  static const auto& dtypes = *new std::map<ncclDataType_t, DType>{
      {ncclInt8, DType::Int8},        {ncclUint8, DType::UInt8},     {ncclInt32, DType::Int32},
      {ncclUint32, DType::UInt32},    {ncclInt64, DType::Int64},     {ncclUint64, DType::UInt64},
      {ncclFloat16, DType::Float16},  {ncclFloat32, DType::Float32}, {ncclFloat64, DType::Float64},
      {ncclBfloat16, DType::BFloat16}};
  return dtypes.at(type);
}

template <class T>
T apply(ncclRedOp_t op, T left, T right) {
  if constexpr (std::is_integral_v<T>) {
    if (op == ncclMin || op == ncclMax) return (left < right) == (op == ncclMin) ? left : right;
    const auto a = static_cast<std::uint64_t>(left);   // NOLINT(*-signed-char-*)
    const auto b = static_cast<std::uint64_t>(right);  // NOLINT(*-signed-char-*)
    return static_cast<T>(op == ncclSum ? a + b : a * b);
  } else {
    const auto a = roundel::nccl::widen(left);
    const auto b = roundel::nccl::widen(right);
    if (op == ncclMin || op == ncclMax)
      return roundel::nccl::narrow<T>(op == ncclMin ? std::fmin(a, b) : std::fmax(a, b));
    return roundel::nccl::narrow<T>(op == ncclSum ? a + b : a * b);
  }
}

/// As in a ring, each part starts at another rank, and is rounded at every hop.
template <class T>
void reduce(const Call& call, std::span<const std::string_view> received) {
  for (std::size_t index = 0; index < call.count; ++index) {
    const auto of = [&](std::size_t hop) {
      T value;
      const std::size_t rank = (index * received.size() / call.count + hop) % received.size();
      std::memcpy(static_cast<void*>(&value), &received[rank][index * sizeof value], sizeof value);
      return value;
    };
    T result = of(0);
    for (std::size_t hop = 1; hop < received.size(); ++hop)
      result = apply(call.op, result, of(hop));
    static_cast<T*>(call.output)[index] = result;
  }
}

}  // namespace

std::size_t Call::input_bytes(int rank, int size) const {
  if (kind == Kind::Receive || (kind == Kind::Broadcast && rank != peer)) return 0;
  return count * size_of(dtype_of(type)) * (kind == Kind::Reducescatter ? size : 1);
}

std::size_t Call::output_bytes(int size) const {
  if (kind == Kind::Send) return 0;
  return count * size_of(dtype_of(type)) * (kind == Kind::Allgather ? size : 1);
}

bool Call::is_valid(int rank, int size) const {
  const auto in = reinterpret_cast<std::uintptr_t>(input);
  const auto out = reinterpret_cast<std::uintptr_t>(output);
  const std::size_t element = size_of(dtype_of(type));
  if (in % element != 0 || out % element != 0 || peer < 0 || peer >= size || op == ncclAvg)
    return false;
  if (std::max(in, out) >= std::min(in + input_bytes(rank, size), out + output_bytes(size)))
    return true;
  const std::size_t own = rank * count * element;
  return in + (kind == Kind::Reducescatter ? own : 0) == out + (kind == Kind::Allgather ? own : 0);
}

std::string Call::heading() const {
  if (!is_collective())
    return fmt::format("{} of type {}{}:", count, static_cast<int>(type), registration);
  return fmt::format("collective {}, {} of type {}, op {}, root {}{}:", static_cast<int>(kind),
                     count, static_cast<int>(type), static_cast<int>(op), peer, registration);
}

std::string Call::message(int rank, int size, int to) const {
  std::string_view bytes(static_cast<const char*>(input), input_bytes(rank, size));
  if (kind == Kind::Reducescatter)
    bytes = bytes.substr(to * output_bytes(size), output_bytes(size));
  return heading().append(bytes);
}

void Call::finish(std::span<const std::string_view> received) const {
  if (kind == Kind::Allreduce || kind == Kind::Reducescatter) {
    return roundel::nccl::with_number(dtype_of(type), [&](auto* number) {
      reduce<std::remove_pointer_t<decltype(number)>>(*this, received);
    });
  }
  auto* to = static_cast<char*>(output);
  for (const std::string_view bytes : received) to += bytes.copy(to, bytes.size());
}

}  // namespace stand_in
