#include "nccl/runtime/library.hpp"

#include <dlfcn.h>

#include <cstdlib>

#include "util/fail.hpp"

namespace roundel::nccl {
namespace {

using detail::fail;

constexpr int kOldestVersion = NCCL_VERSION(2, 18, 0);
/// Earlier versions round each ncclMemAlloc up to the size of a multicast object, which is far
/// larger than a bucket.
constexpr int kOldestToRegister = NCCL_VERSION(2, 27, 0);
constexpr const char* kRemedy =
    "install NCCL 2.18 or later, and import the framework first or name the library in "
    "ROUNDEL_NCCL_LIBRARY";

void* open_library() {
  constexpr int kFlags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
  const char* chosen = std::getenv("ROUNDEL_NCCL_LIBRARY");
  if (chosen != nullptr && *chosen != 0) return dlopen(chosen, kFlags);
  // If a libnccl.so.2 is already loaded, dlopen returns that copy without searching.
  void* const handle = dlopen("libnccl.so.2", kFlags);
  return handle != nullptr ? handle : dlopen(ROUNDEL_NCCL_AT_BUILD, kFlags);
}

}  // namespace

Library::Library() : handle_(open_library()) {
  int version = 0;
  Symbol<decltype(ncclGetVersion)>(this, "ncclGetVersion")(&version);
  if (version < kOldestVersion) {
    fail(ErrorCode::System, "NCCL {}.{} is too old: {}", version / 10000, version / 100 % 100,
         kRemedy);
  }
  if (version >= kOldestToRegister) registration_ = Registration{this};
}

const Library::Registration& Library::registration() const {
  if (!registration_) fail(ErrorCode::System, "registered memory needs NCCL 2.27 or later");
  return *registration_;
}

const Library& Library::get() {
  static const Library instance;
  return instance;
}

void* Library::find(const char* name) {
  void* const function = handle_ == nullptr ? nullptr : dlsym(handle_, name);
  if (function == nullptr) fail(ErrorCode::System, "cannot load NCCL ({}): {}", dlerror(), kRemedy);
  return function;
}

void Library::check(ncclResult_t result, std::string_view call) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail(ErrorCode::System, "NCCL failed in {}: {}: {}. NCCL_DEBUG=WARN may tell more", call,
       error_string(result), last_error(ncclComm_t{}));
}

}  // namespace roundel::nccl
