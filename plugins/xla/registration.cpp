// What the adapters call through ctypes.

#include <cstring>

#include "xla/frame.hpp"
#include "xla/handlers.hpp"

namespace roundel::xla {

/// For JAX, which registers handlers itself.
extern "C" ROUNDEL_API XLA_FFI_Handler* roundel_xla_handler(const char* name,
                                                            std::int32_t device_type) {
  return find_handler(name, device_type);
}

/// For TensorFlow, which has no call for it. Gives the problem, or an empty string.
extern "C" ROUNDEL_API const char* roundel_xla_register(const XLA_FFI_Api* api) {
  static std::string problem;
  if (api->api_version.major_version != XLA_FFI_API_MAJOR)
    return "its FFI has another major version";
  for (const Target& target : targets()) {
    const char* const platform = target.device_type == ROUNDEL_CPU ? "Host" : "CUDA";
    XLA_FFI_Handler_Register_Args entry{
        XLA_FFI_Handler_Register_Args_STRUCT_SIZE,   nullptr,
        {target.name, std::strlen(target.name)},     {platform, std::strlen(platform)},
        {nullptr, nullptr, nullptr, target.handler}, 0};
    if (XLA_FFI_Error* const error = api->XLA_FFI_Handler_Register(&entry)) {
      problem = take_message(*api, error);
      break;
    }
  }
  return problem.c_str();
}

}  // namespace roundel::xla
