// The entry points that the Python adapters call through ctypes.

#include <array>
#include <cstring>

#include "xla/counters.hpp"
#include "xla/frame.hpp"
#include "xla/handlers.hpp"

namespace roundel::xla {

/// For JAX, which registers handlers itself.
extern "C" ROUNDEL_API XLA_FFI_Handler* roundel_xla_handler(const char* name,
                                                            std::int32_t device_type) {
  return find_handler(name, device_type);
}

extern "C" ROUNDEL_API std::int32_t* roundel_xla_counter(std::uint32_t number) {
  return &counter(number);
}

extern "C" ROUNDEL_API std::int32_t roundel_xla_can_overlap() { return can_overlap() ? 1 : 0; }

/// For TensorFlow, which has no API to register handlers. Returns an error message, or an empty
/// string.
extern "C" ROUNDEL_API const char* roundel_xla_register(const XLA_FFI_Api* api) {
  static std::string problem;
  if (api->api_version.major_version != XLA_FFI_API_MAJOR)
    return "its FFI has another major version";
  for (const Target& target : targets()) {
    const char* const platform = target.device_type == ROUNDEL_CPU ? "Host" : "CUDA";
    // Newer versions of XLA add fields to `bundle`, which moves the fields after it. Those are all
    // left zero, so a zero-padded struct is valid in every version.
    struct {
      XLA_FFI_Handler_Register_Args entry;
      std::array<void*, 4> room_to_grow;
    } padded;
    std::memset(&padded, 0, sizeof padded);
    padded.entry.struct_size = sizeof padded;
    padded.entry.name = {target.name, std::strlen(target.name)};
    padded.entry.platform = {platform, std::strlen(platform)};
    padded.entry.bundle.execute = target.handler;
    if (XLA_FFI_Error* const error = api->XLA_FFI_Handler_Register(&padded.entry)) {
      problem = take_message(*api, error);
      break;
    }
  }
  return problem.c_str();
}

}  // namespace roundel::xla
