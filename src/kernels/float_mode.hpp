#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace roundel::detail {

/// Rounds to nearest and keeps subnormals while it lives. Any caller's thread may run a kernel, and
/// its mode (torch.set_flush_denormal, for one) must not change the result.
class StandardFloatMode {
 public:
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

#if defined(__x86_64__)
  StandardFloatMode() : saved_(_mm_getcsr()) {
    if (differs()) _mm_setcsr(kStandard);
  }
  ~StandardFloatMode() {
    if (differs()) _mm_setcsr(saved_);
  }

 private:
  static constexpr unsigned kStandard = 0x1f80;
  static constexpr unsigned kStatusFlags = 0x3f;

  [[nodiscard]] bool differs() const { return (saved_ & ~kStatusFlags) != kStandard; }

  unsigned saved_;
#else
  StandardFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

}  // namespace roundel::detail
