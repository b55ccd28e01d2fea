#include "xla/frame.hpp"

#include <algorithm>

#include "common/cuda_driver.hpp"

namespace roundel::xla {
namespace {

/// The first FFI version that has everything the handlers use.
constexpr int kOldestMinorVersion = 1;

std::int32_t dtype_of(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_PRED: return ROUNDEL_BOOL;
    case XLA_FFI_DataType_S8: return ROUNDEL_INT8;
    case XLA_FFI_DataType_S16: return ROUNDEL_INT16;
    case XLA_FFI_DataType_S32: return ROUNDEL_INT32;
    case XLA_FFI_DataType_S64: return ROUNDEL_INT64;
    case XLA_FFI_DataType_U8: return ROUNDEL_UINT8;
    case XLA_FFI_DataType_U16: return ROUNDEL_UINT16;
    case XLA_FFI_DataType_U32: return ROUNDEL_UINT32;
    case XLA_FFI_DataType_U64: return ROUNDEL_UINT64;
    case XLA_FFI_DataType_F16: return ROUNDEL_FLOAT16;
    case XLA_FFI_DataType_BF16: return ROUNDEL_BFLOAT16;
    case XLA_FFI_DataType_F32: return ROUNDEL_FLOAT32;
    case XLA_FFI_DataType_F64: return ROUNDEL_FLOAT64;
    case XLA_FFI_DataType_C64: return ROUNDEL_COMPLEX64;
    case XLA_FFI_DataType_C128: return ROUNDEL_COMPLEX128;
    default:
      throw Failure(XLA_FFI_Error_Code_INVALID_ARGUMENT,
                    "Roundel has no dtype for XLA's type " + std::to_string(type));
  }
}

std::string_view view_of(const XLA_FFI_ByteSpan& span) { return {span.ptr, span.len}; }

/// Newer headers have another name for the same entry of the function table.
auto* message_getter(const auto& api) {
  if constexpr (requires { api.XLA_FFI_Error_GetDetails; }) {
    return api.XLA_FFI_Error_GetDetails;
  } else {
    return api.XLA_FFI_Error_GetMessage;
  }
}

template <class Query>
std::string ask_for_message(void (*getter)(Query*), XLA_FFI_Error* error) {
  Query query{};
  query.struct_size = sizeof query;
  query.error = error;
  query.message = "";
  getter(&query);
  return query.message;
}

}  // namespace

bool answer_query(const XLA_FFI_CallFrame& call) {
  auto* const extension = call.extension_start;
  if (extension == nullptr || extension->type != XLA_FFI_Extension_Metadata) return false;
  // Report the runtime's own FFI version: old runtimes accept no other, and new ones reject old
  // versions.
  const int theirs = call.api == nullptr ? 0 : call.api->api_version.minor_version;
  XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          std::clamp(theirs, kOldestMinorVersion, XLA_FFI_API_MINOR)};
  metadata.traits = 0;  // A CUDA graph would replay the copies without the negotiation.
  return true;
}

XLA_FFI_Error* make_error(const XLA_FFI_Api& api, XLA_FFI_Error_Code code, const char* message) {
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
  return api.XLA_FFI_Error_Create(&error);
}

std::string take_message(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  std::string message = ask_for_message(message_getter(api), error);
  XLA_FFI_Error_Destroy_Args end{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  api.XLA_FFI_Error_Destroy(&end);
  return message;
}

void require_ok(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  if (error != nullptr) throw Failure(XLA_FFI_Error_Code_INTERNAL, take_message(api, error));
}

Frame::Frame(const XLA_FFI_CallFrame& call, std::int32_t device_type)
    : call_(&call), device_type_(device_type) {
  if (device_type == ROUNDEL_CPU) return;
  // Ask CUDA, since XLA's device ordinal is logical. XLA's context is current during a computation.
  device_index_ = plugin::cuda::current_device();
  XLA_FFI_Stream_Get_Args stream{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, call.ctx, nullptr};
  require_ok(*call.api, call.api->XLA_FFI_Stream_Get(&stream));
  stream_ = stream.stream;
}

std::string_view Frame::attribute(std::string_view name) const {
  const XLA_FFI_Attrs& all = call_->attrs;
  for (std::int64_t index = 0; index < all.size; ++index) {
    if (all.types[index] == XLA_FFI_AttrType_STRING && view_of(*all.names[index]) == name)
      return view_of(*static_cast<const XLA_FFI_ByteSpan*>(all.attrs[index]));
  }
  throw Failure(XLA_FFI_Error_Code_INVALID_ARGUMENT,
                "Roundel's custom call lacks the attribute '" + std::string(name) + "'");
}

std::vector<roundel_tensor> Frame::inputs() const {
  return tensors(call_->args.args, call_->args.size);
}

std::vector<roundel_tensor> Frame::outputs() const {
  return tensors(call_->rets.rets, call_->rets.size);
}

std::vector<roundel_tensor> Frame::tensors(void* const* buffers, std::int64_t size) const {
  std::vector<roundel_tensor> result;
  result.reserve(size);
  for (std::int64_t index = 0; index + 1 < size; ++index) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(buffers[index]);
    result.push_back({buffer.data, buffer.dims, static_cast<std::int32_t>(buffer.rank),
                      dtype_of(buffer.dtype), device_type_, device_index_});
  }
  return result;
}

}  // namespace roundel::xla
