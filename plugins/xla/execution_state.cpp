#include "xla/execution_state.hpp"

#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "xla/frame.hpp"

namespace roundel::xla {

#if XLA_FFI_API_MINOR >= 3

namespace {

/// FFI 0.3 declares the calls for this state too, but its first runtimes may not implement them.
constexpr int kMinorVersionWithState = 4;

/// JAX and TensorFlow each contain their own XLA, and each XLA assigns its own type ids.
XLA_FFI_TypeId type_id_in(const XLA_FFI_Api& api) {
  static std::mutex mutex;
  static std::map<const XLA_FFI_Api*, XLA_FFI_TypeId> ids;
  const std::lock_guard lock(mutex);
  if (!ids.contains(&api)) {
    constexpr const char* kName = "roundel_execution_state";
    static constexpr XLA_FFI_TypeInfo kInfo{
        sizeof kInfo, nullptr, [](void* state) { delete static_cast<std::any*>(state); }};
    XLA_FFI_TypeId id{};
    XLA_FFI_Type_Register_Args type{
        XLA_FFI_Type_Register_Args_STRUCT_SIZE, nullptr, {kName, std::strlen(kName)}, &id, &kInfo};
    require_ok(api, api.XLA_FFI_Type_Register(&type));
    ids[&api] = id;
  }
  return ids[&api];
}

}  // namespace

bool has_execution_state(const XLA_FFI_Api* api) {
  return api != nullptr && api->api_version.minor_version >= kMinorVersionWithState;
}

// The state of the initialize stage lasts for one run, and the execute stage can reach it.
std::any& execution_state(const XLA_FFI_CallFrame& call) {
  constexpr auto kStage = XLA_FFI_ExecutionStage_INITIALIZE;
  const XLA_FFI_Api& api = *call.api;
  XLA_FFI_TypeId id = type_id_in(api);
  XLA_FFI_State_Get_Args query{
      XLA_FFI_State_Get_Args_STRUCT_SIZE, nullptr, call.ctx, kStage, &id, nullptr};
  XLA_FFI_Error* const is_unset = api.XLA_FFI_State_Get(&query);
  if (is_unset == nullptr) return *static_cast<std::any*>(query.state);
  take_message(api, is_unset);
  auto state = std::make_unique<std::any>();
  XLA_FFI_State_Set_Args given{
      XLA_FFI_State_Set_Args_STRUCT_SIZE, nullptr, call.ctx, kStage, &id, state.get()};
  require_ok(api, api.XLA_FFI_State_Set(&given));
  return *state.release();
}

#else

bool has_execution_state(const XLA_FFI_Api* /*api*/) { return false; }

std::any& execution_state(const XLA_FFI_CallFrame& /*call*/) {
  throw Failure(XLA_FFI_Error_Code_UNIMPLEMENTED, "roundel: build Roundel with a newer jaxlib");
}

#endif

}  // namespace roundel::xla
