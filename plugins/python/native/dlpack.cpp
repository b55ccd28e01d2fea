#include "dlpack.hpp"

#include <algorithm>
#include <array>
#include <tuple>

#include <nanobind/ndarray.h>

#include "roundel/error.hpp"

namespace roundel::python {
namespace {

namespace nb = nanobind;
using Code = nb::dlpack::dtype_code;

constexpr const char* kUnconsumed = "dltensor";
constexpr const char* kExchangeApi = "dlpack_exchange_api";

/// The start of DLPack's DLPackExchangeAPI, in major version 1.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  std::array<void*, 4> unused;
  int (*view)(PyObject* tensor, nb::dlpack::dltensor* result);
};

const ExchangeApi* exchange_api = nullptr;

/// DLPack's DLManagedTensor.
struct ManagedTensor {
  nb::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(ManagedTensor*);
};

struct Export {
  Tensor tensor;
  std::vector<std::int64_t> strides;
  ManagedTensor managed;
};

struct Encoding {
  DType dtype;
  Code code;
  std::uint8_t bits;

  [[nodiscard]] nb::dlpack::dtype dlpack() const {
    return {static_cast<std::uint8_t>(code), bits, 1};
  }
};

constexpr std::array<Encoding, 15> kEncodings{{
    {DType::Float32, Code::Float, 32},
    {DType::BFloat16, Code::Bfloat, 16},
    {DType::Float16, Code::Float, 16},
    {DType::Float64, Code::Float, 64},
    {DType::Int64, Code::Int, 64},
    {DType::Int32, Code::Int, 32},
    {DType::Int16, Code::Int, 16},
    {DType::Int8, Code::Int, 8},
    {DType::UInt64, Code::UInt, 64},
    {DType::UInt32, Code::UInt, 32},
    {DType::UInt16, Code::UInt, 16},
    {DType::UInt8, Code::UInt, 8},
    {DType::Bool, Code::Bool, 8},
    {DType::Complex64, Code::Complex, 64},
    {DType::Complex128, Code::Complex, 128},
}};

const Encoding& find_encoding(auto&& matches) {
  const auto* found = std::find_if(kEncodings.begin(), kEncodings.end(), matches);
  if (found != kEncodings.end()) return *found;
  throw Error(ErrorCode::InvalidArgument, "the dtype is not supported");
}

bool is_contiguous(const nb::dlpack::dltensor& tensor) {
  if (tensor.strides == nullptr) return true;
  bool contiguous = true;
  std::int64_t expected = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    contiguous &= tensor.shape[axis] == 1 || tensor.strides[axis] == expected;
    expected *= tensor.shape[axis];
  }
  return contiguous || expected == 0;
}

const Encoding& encoding_named(std::string_view name) {
  return find_encoding([&](const Encoding& e) { return to_string(e.dtype) == name; });
}

nb::dlpack::dltensor& tensor_in(nb::handle capsule) {
  auto* managed = static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), kUnconsumed));
  if (managed == nullptr) throw nb::python_error();
  return managed->tensor;
}

Tensor view_of_dltensor(const nb::dlpack::dltensor& tensor) {
  if (!is_contiguous(tensor)) throw Error(ErrorCode::InvalidArgument, "the tensor has gaps");
  // DLPack's "CUDA host" is pinned memory, which is host memory to us.
  const bool pinned = tensor.device.device_type == nb::device::cuda_host::value;
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          find_encoding([&](const Encoding& e) { return e.dlpack() == tensor.dtype; }).dtype,
          {tensor.shape, tensor.shape + tensor.ndim},
          {pinned ? DeviceType::Cpu : static_cast<DeviceType>(tensor.device.device_type),
           tensor.device.device_id}};
}

bool is_simple(const nb::dlpack::dltensor& tensor) {
  return tensor.device.device_type == nb::device::cpu::value && is_contiguous(tensor) &&
         std::any_of(kEncodings.begin(), kEncodings.end(), [&](const Encoding& e) {
           return e.dlpack() == tensor.dtype && e.code != Code::Complex;
         });
}

}  // namespace

Tensor view_of(nb::handle capsule) { return view_of_dltensor(tensor_in(capsule)); }

void view_tensors_with(nb::handle api) {
  if (PyCapsule_IsValid(api.ptr(), kExchangeApi) == 0) return;
  const auto* offered = static_cast<ExchangeApi*>(PyCapsule_GetPointer(api.ptr(), kExchangeApi));
  if (offered->major == 1 && offered->view != nullptr) exchange_api = offered;
}

std::optional<Tensor> view_if_simple(nb::handle tensor, nb::handle to_dlpack) {
  nb::dlpack::dltensor view;
  nb::object capsule;
  bool has_view = false;
  if (exchange_api != nullptr) {
    has_view = exchange_api->view(tensor.ptr(), &view) == 0;
  } else {
    capsule = nb::steal(PyObject_CallOneArg(to_dlpack.ptr(), tensor.ptr()));
    has_view = capsule.is_valid();
    if (has_view) view = tensor_in(capsule);
  }
  if (!has_view) {
    PyErr_Clear();  // The general path raises a clearer error.
    return std::nullopt;
  }
  return is_simple(view) ? std::optional(view_of_dltensor(view)) : std::nullopt;
}

const std::byte* host_bytes(const Tensor& tensor) {
  // A tensor subclass that only wraps other tensors has a shape but no memory.
  if (tensor.device.type == DeviceType::Cpu && (tensor.data != nullptr || byte_size(tensor) == 0))
    return static_cast<const std::byte*>(tensor.data);
  throw Error(ErrorCode::InvalidArgument, "the tensor must have its own data, in host memory");
}

nb::object capsule_of(Tensor tensor) {
  auto owned = std::make_unique<Export>(Export{std::move(tensor), {}, {}});
  Tensor& kept = owned->tensor;
  owned->strides.assign(kept.shape.size(), 1);
  for (std::size_t axis = kept.shape.size(); axis > 1; --axis) {
    owned->strides[axis - 2] =
        owned->strides[axis - 1] * std::max<std::int64_t>(kept.shape[axis - 1], 1);
  }
  owned->managed = {
      {kept.data,
       {static_cast<std::int32_t>(kept.device.type), kept.device.index},
       static_cast<std::int32_t>(kept.shape.size()),
       find_encoding([&](const Encoding& e) { return e.dtype == kept.dtype; }).dlpack(),
       kept.shape.data(),
       owned->strides.data()},
      owned.get(),
      [](ManagedTensor* managed) { delete static_cast<Export*>(managed->context); }};

  // A consumer renames the capsule, and calls the deleter itself.
  PyObject* capsule = PyCapsule_New(&owned->managed, kUnconsumed, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kUnconsumed) == 0) return;
    auto* managed = static_cast<ManagedTensor*>(PyCapsule_GetPointer(self, kUnconsumed));
    managed->deleter(managed);
  });
  if (capsule == nullptr) throw nb::python_error();
  std::ignore = owned.release();
  return nb::steal(capsule);
}

std::vector<std::string_view> dtype_names() {
  std::vector<std::string_view> names;
  names.reserve(kEncodings.size());
  for (const Encoding& encoding : kEncodings) names.push_back(to_string(encoding.dtype));
  return names;
}

DType dtype_named(std::string_view name) { return encoding_named(name).dtype; }

bool relabel(nb::handle capsule, std::string_view from, std::string_view to) {
  nb::dlpack::dtype& dtype = tensor_in(capsule).dtype;
  if (dtype != encoding_named(from).dlpack()) return false;
  dtype = encoding_named(to).dlpack();
  return true;
}

}  // namespace roundel::python
