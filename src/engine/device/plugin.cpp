#include "engine/device/plugin.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "util/fail.hpp"

namespace roundel::detail {
namespace {

std::filesystem::path installed_plugin() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&load_plugin), &own);
  return std::filesystem::path(own.dli_fname).replace_filename("libroundel_nccl.so");
}

}  // namespace

roundel_backend load_plugin(const std::string& chosen) {
  std::string path = chosen;
  if (path.empty()) {
    path = installed_plugin();
    if (std::error_code ignored; !std::filesystem::exists(path, ignored)) {
      fail(ErrorCode::System,
           "the tensor is on a GPU, but the plugin '{}' is missing: install the CUDA Toolkit and "
           "NCCL with its header, and build Roundel again",
           path);
    }
  }
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  void* const entry = library == nullptr ? nullptr : dlsym(library, "roundel_backend_for");
  if (entry == nullptr) {
    fail(ErrorCode::System,
         "cannot load the GPU plugin: {}. Check ROUNDEL_CUDA_PLUGIN, or build Roundel again",
         dlerror());
  }
  const roundel_backend* offered = nullptr;
  for (int version = ROUNDEL_BACKEND_VERSION; version > 0 && offered == nullptr; --version)
    offered = reinterpret_cast<decltype(&roundel_backend_for)>(entry)(version);
  if (offered == nullptr || offered->struct_size < offsetof(roundel_backend, allocate_registered)) {
    fail(ErrorCode::System,
         "the plugin '{}' does not serve version {} of the interface, or an earlier one: build it "
         "again",
         path, ROUNDEL_BACKEND_VERSION);
  }
  roundel_backend backend{};
  std::memcpy(&backend, offered, std::min(offered->struct_size, sizeof backend));
  return backend;
}

}  // namespace roundel::detail
