#pragma once

#include <utility>

#include <fmt/format.h>

#include "roundel/error.hpp"

namespace roundel::detail {

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorCode::InvalidArgument, format, std::forward<Args>(args)...);
}

}  // namespace roundel::detail
