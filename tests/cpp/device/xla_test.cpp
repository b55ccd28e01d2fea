// The XLA handlers for GPUs, called as XLA would, by each rank of a job on the stand-in.

#include <array>

#include "device/gpus.hpp"
#include "roundel/roundel.hpp"
#include "xla/handlers.hpp"

struct XLA_FFI_Error {  // NOLINT(readability-identifier-naming): XLA's header names it.
  std::string message;
};

namespace roundel::test {
namespace {

XLA_FFI_Api make_api() {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* given) {
    return new XLA_FFI_Error{given->message};
  };
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* query) -> XLA_FFI_Error* {
    query->stream = reinterpret_cast<Device*>(query->ctx)->stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* query) -> XLA_FFI_Error* {
    query->device_ordinal = reinterpret_cast<Device*>(query->ctx)->index;
    return nullptr;
  };
  return api;
}

XLA_FFI_Buffer buffer_of(Tensor& tensor) {
  return {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_F32, tensor.data, 1,
          tensor.shape.data()};
}

/// Returns the error's message, if any.
std::string call(std::string_view request, Tensor input, Tensor output) {
  const XLA_FFI_Api api = make_api();
  std::array buffers{buffer_of(input), buffer_of(output)};
  std::array<void*, 2> arguments{buffers.data(), nullptr};
  std::array<void*, 2> results{&buffers[1], nullptr};
  XLA_FFI_AttrType type = XLA_FFI_AttrType_STRING;
  XLA_FFI_ByteSpan name{"request", 7};
  XLA_FFI_ByteSpan value{request.data(), request.size()};
  XLA_FFI_ByteSpan* names = &name;
  void* values = &value;
  XLA_FFI_CallFrame frame{XLA_FFI_CallFrame_STRUCT_SIZE,
                          nullptr,
                          &api,
                          reinterpret_cast<decltype(XLA_FFI_CallFrame::ctx)>(&input.device),
                          XLA_FFI_ExecutionStage_EXECUTE,
                          {XLA_FFI_Args_STRUCT_SIZE, nullptr, 2, nullptr, arguments.data()},
                          {XLA_FFI_Rets_STRUCT_SIZE, nullptr, 2, nullptr, results.data()},
                          {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, 1, &type, &names, &values},
                          nullptr};
  const std::unique_ptr<XLA_FFI_Error> error(
      xla::find_handler("roundel_collective", ROUNDEL_CUDA)(&frame));
  return error ? error->message : "";
}

TEST(XlaOnGpus, OrdersEachCollectiveInXlasStreamWithoutWaitingForIt) {
  const int rank = init().rank();
  const Device device = new_stream(rank);
  const std::vector<std::pair<std::string, Floats>> cases{{"allreduce", {12, 14}},
                                                          {"broadcast", {1, 2}},
                                                          {"allgather", {1, 2, 11, 12}},
                                                          {"alltoall", {1.0F + rank, 11.0F + rank}},
                                                          {"reducescatter", {12.0F + 2 * rank}}};
  for (const auto& [kind, expected] : cases) {
    const Tensor input = produce(device, {1.0F + 10 * rank, 2.0F + 10 * rank});
    const Tensor output = produce(device, Floats(expected.size()));
    const int synchronizations = stand_in::controls().synchronizations;
    EXPECT_EQ(call(R"({"kind": ")" + kind + R"("})", input, output), "");
    EXPECT_EQ(stand_in::controls().synchronizations, synchronizations);
    EXPECT_EQ(consume(output, device), expected) << kind;
  }
}

TEST(XlaOnGpus, GivesTheEnginesMessage) {
  const int rank = init().rank();
  const Tensor tensor = produce(new_stream(rank), Floats(1 + rank));
  const std::string message = call(R"({"kind": "allreduce", "name": "loss"})", tensor, tensor);
  EXPECT_TRUE(message.starts_with("roundel: Mismatched allreduce 'loss'")) << message;
  shutdown();
}

}  // namespace
}  // namespace roundel::test
