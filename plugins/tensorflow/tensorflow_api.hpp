// The part of TensorFlow's C API that the ops use, looked up in the TensorFlow that is running.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

namespace roundel::tensorflow {

// TensorFlow's opaque types.
struct Context;
struct KernelBuilder;
struct OpBuilder;
struct ShapeContext;
struct Status;
struct Tensor;
struct Done;

struct StringView {
  const char* data;
  std::size_t size;
};

enum class Code : int {
  Ok = 0,
  Unknown = 2,
  InvalidArgument = 3,
  ResourceExhausted = 8,
  FailedPrecondition = 9,
};

/// An exception that guarded() reports as the op's error.
class Failure : public std::runtime_error {
 public:
  Failure(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] Code code() const { return code_; }

 private:
  Code code_;
};

/// Converts to a pointer to the function or object of this name. Throws if TensorFlow has none.
class Symbol {
 public:
  explicit Symbol(const char* name);

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address_);
  }

 private:
  void* address_;
};

struct Api {
  using Deallocator = void (*)(void* data, std::size_t bytes, void* argument);
  using Create = void* (*)(void*);
  using Destroy = void (*)(void*);

  Status* (*new_status)() = Symbol("TF_NewStatus");
  void (*delete_status)(Status*) = Symbol("TF_DeleteStatus");
  void (*set_status)(Status*, Code, const char*) = Symbol("TF_SetStatus");
  Code (*code)(const Status*) = Symbol("TF_GetCode");
  const char* (*message)(const Status*) = Symbol("TF_Message");

  Tensor* (*new_tensor)(int type, const std::int64_t* shape, int rank, void* data, std::size_t,
                        Deallocator, void*) = Symbol("TF_NewTensor");
  Tensor* (*allocate_tensor)(int type, const std::int64_t* shape, int rank,
                             std::size_t bytes) = Symbol("TF_AllocateTensor");
  void (*delete_tensor)(Tensor*) = Symbol("TF_DeleteTensor");
  int (*type)(const Tensor*) = Symbol("TF_TensorType");
  int (*rank)(const Tensor*) = Symbol("TF_NumDims");
  std::int64_t (*extent)(const Tensor*, int) = Symbol("TF_Dim");
  void* (*data)(const Tensor*) = Symbol("TF_TensorData");
  std::size_t (*bytes)(const Tensor*) = Symbol("TF_TensorByteSize");
  std::size_t (*size_of)(int type) = Symbol("TF_DataTypeSize");

  int (*input_count)(Context*) = Symbol("TF_NumInputs");
  void (*get_input)(Context*, int, Tensor**, Status*) = Symbol("TF_GetInput");
  void (*set_output)(Context*, int, const Tensor*, Status*) = Symbol("TF_SetOutput");
  Tensor* (*forward_or_allocate)(Context*, const int* inputs, int count, int output,
                                 const std::int64_t* shape, int rank, int* forwarded,
                                 Status*) = Symbol("TF_ForwardInputOrAllocateOutput");
  Tensor* (*allocate_output)(Context*, int output, int type, const std::int64_t* shape, int rank,
                             std::size_t bytes, Status*) = Symbol("TF_AllocateOutput");
  void (*fail)(Context*, Status*) = Symbol("TF_OpKernelContext_Failure");
  StringView (*node_name)(Context*) = Symbol("TF_GetOpKernelName");
  std::uint64_t (*frame)(Context*) = Symbol("TF_GetFrameId");
  std::int64_t (*iteration)(Context*) = Symbol("TF_GetIterId");

  OpBuilder* (*new_op)(const char*) = Symbol("TF_NewOpDefinitionBuilder");
  void (*add_attribute)(OpBuilder*, const char*) = Symbol("TF_OpDefinitionBuilderAddAttr");
  void (*add_input)(OpBuilder*, const char*) = Symbol("TF_OpDefinitionBuilderAddInput");
  void (*add_output)(OpBuilder*, const char*) = Symbol("TF_OpDefinitionBuilderAddOutput");
  void (*set_stateful)(OpBuilder*, bool) = Symbol("TF_OpDefinitionBuilderSetIsStateful");
  void (*set_shape_function)(OpBuilder*, void (*)(ShapeContext*, Status*)) =
      Symbol("TF_OpDefinitionBuilderSetShapeInferenceFunction");
  void (*set_unknown_shapes)(ShapeContext*,
                             Status*) = Symbol("TF_ShapeInferenceContextSetUnknownShape");
  void (*register_op)(OpBuilder*, Status*) = Symbol("TF_RegisterOpDefinition");

  KernelBuilder* (*new_kernel)(const char* op, const char* device, Create,
                               void (*)(void*, Context*), Destroy) = Symbol("TF_NewKernelBuilder");
  KernelBuilder* (*new_async_kernel)(const char* op, const char* device, Create,
                                     void (*)(void*, Context*, Done*),
                                     Destroy) = Symbol("TF_NewAsyncKernelBuilder");
  void (*in_host_memory)(KernelBuilder*, const char*) = Symbol("TF_KernelBuilder_HostMemory");
  void (*run_done)(Done*) = Symbol("TF_RunAsyncOpKernelDoneCallback");
  void (*register_kernel)(const char*, KernelBuilder*,
                          Status*) = Symbol("TF_RegisterKernelBuilder");
};

const Api& api();

/// Copies the callback so that it stays valid after the kernel returns. The result is empty if this
/// TensorFlow does not allow that.
std::function<void()> keep(Done* done);

/// Calls `function(arguments..., status)`, and throws if the status is bad.
template <class Function, class... Arguments>
auto checked(Function function, Arguments... arguments) {
  const std::unique_ptr<Status, void (*)(Status*)> status(api().new_status(), api().delete_status);
  const auto check = [&] {
    const Code code = api().code(status.get());
    if (code != Code::Ok) throw Failure(code, api().message(status.get()));
  };
  if constexpr (std::is_void_v<decltype(function(arguments..., status.get()))>) {
    function(arguments..., status.get());
    check();
  } else {
    auto result = function(arguments..., status.get());
    check();
    return result;
  }
}

/// Runs a kernel's body, and makes what it throws the op's error.
void guarded(Context* context, const std::function<void()>& body) noexcept;

}  // namespace roundel::tensorflow
