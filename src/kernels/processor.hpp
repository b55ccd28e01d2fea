#pragma once

namespace roundel::detail {

inline bool runs_on_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace roundel::detail
