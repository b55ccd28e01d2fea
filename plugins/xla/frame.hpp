#pragma once

#include <xla/ffi/api/c_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/roundel.h"

namespace roundel::xla {

class Failure : public std::runtime_error {
 public:
  Failure(XLA_FFI_Error_Code code, const std::string& message)
      : std::runtime_error(message), code_(code) {}
  [[nodiscard]] XLA_FFI_Error_Code code() const { return code_; }

 private:
  XLA_FFI_Error_Code code_;
};

/// Answers XLA if it only asks for the handler's version, and returns whether it did.
bool answer_query(const XLA_FFI_CallFrame& call);
XLA_FFI_Error* make_error(const XLA_FFI_Api& api, XLA_FFI_Error_Code code, const char* message);
/// Returns the error's message, and destroys the error.
std::string take_message(const XLA_FFI_Api& api, XLA_FFI_Error* error);
/// Throws the error, if there is one.
void require_ok(const XLA_FFI_Api& api, XLA_FFI_Error* error);

/// One call of a handler, in the engine's terms.
///
/// The last argument and the last result only put the calls in order, and are left out.
class Frame {
 public:
  Frame(const XLA_FFI_CallFrame& call, std::int32_t device_type);

  [[nodiscard]] std::string_view attribute(std::string_view name) const;
  [[nodiscard]] std::vector<roundel_tensor> inputs() const;
  [[nodiscard]] std::vector<roundel_tensor> outputs() const;
  [[nodiscard]] const XLA_FFI_CallFrame& call() const { return *call_; }
  [[nodiscard]] bool is_on_gpu() const { return device_type_ != ROUNDEL_CPU; }
  /// Null if the call runs on the CPU.
  [[nodiscard]] void* stream() const { return stream_; }

 private:
  [[nodiscard]] std::vector<roundel_tensor> tensors(void* const* buffers, std::int64_t size) const;

  const XLA_FFI_CallFrame* call_;
  std::int32_t device_type_;
  std::int32_t device_index_ = 0;
  void* stream_ = nullptr;
};

}  // namespace roundel::xla
