#pragma once

#include <new>
#include <string>

#include "roundel/error.hpp"
#include "roundel/roundel.h"

namespace roundel::detail {

/// The message of this thread's last failure in guarded(). Each shared library has its own.
inline thread_local std::string last_error;

/// Runs `body`, and turns an exception into a status, since none may cross into C.
roundel_status guarded(auto&& body) noexcept {
  try {
    body();
    return ROUNDEL_OK;
  } catch (const Error& error) {
    last_error = error.what();
    return static_cast<roundel_status>(error.code());
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
    return ROUNDEL_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_error = error.what();
    return ROUNDEL_SYSTEM;
  }
}

}  // namespace roundel::detail
