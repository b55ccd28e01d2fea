// The element types of the kernels. This code also runs on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "roundel/tensor.hpp"
#include "util/portable.hpp"

namespace roundel::nccl {

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

/// The type in which arithmetic on a T is done.
template <class T>
using Math = std::conditional_t<kIsHalf<T>, float, T>;

template <class T>
ROUNDEL_PORTABLE Math<T> widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

/// Rounds once, to nearest even.
template <class To, class From>
ROUNDEL_PORTABLE To narrow(From value) {
  constexpr bool kDouble = std::is_same_v<From, double>;
  if constexpr (std::is_same_v<To, __half>) {
    return kDouble ? __double2half(value) : __float2half_rn(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, __nv_bfloat16>) {
    return kDouble ? __double2bfloat16(value) : __float2bfloat16_rn(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

/// `value / divisor * factor`. Dividing is slow, and a reciprocal is exact only for a power of two.
template <class Float>
class Scaler {
 public:
  ROUNDEL_PORTABLE Scaler(double factor, int divisor)
      : divides_((divisor & (divisor - 1)) != 0),
        factor_(static_cast<Float>(divides_ ? factor : factor / divisor)),
        divisor_(static_cast<Float>(divisor)) {}

  ROUNDEL_PORTABLE Float operator()(Float value) const {
    return (divides_ ? value / divisor_ : value) * factor_;
  }

 private:
  bool divides_;
  Float factor_;
  Float divisor_;
};

/// Calls `visit` with a null pointer to the float's type.
template <class Visit>
ROUNDEL_PORTABLE void with_float(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Float16: return visit(static_cast<__half*>(nullptr));
    case DType::BFloat16: return visit(static_cast<__nv_bfloat16*>(nullptr));
    case DType::Float32: return visit(static_cast<float*>(nullptr));
    default: return visit(static_cast<double*>(nullptr));
  }
}

/// The same for any real number.
template <class Visit>
ROUNDEL_PORTABLE void with_number(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::Int8: return visit(static_cast<std::int8_t*>(nullptr));
    case DType::Int16: return visit(static_cast<std::int16_t*>(nullptr));
    case DType::Int32: return visit(static_cast<std::int32_t*>(nullptr));
    case DType::Int64: return visit(static_cast<std::int64_t*>(nullptr));
    case DType::UInt8: return visit(static_cast<std::uint8_t*>(nullptr));
    case DType::UInt16: return visit(static_cast<std::uint16_t*>(nullptr));
    case DType::UInt32: return visit(static_cast<std::uint32_t*>(nullptr));
    case DType::UInt64: return visit(static_cast<std::uint64_t*>(nullptr));
    default: return with_float(dtype, visit);
  }
}

}  // namespace roundel::nccl
