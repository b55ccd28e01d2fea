#include "kernels/stream_copy.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "util/byte_count.hpp"

namespace roundel::detail {

void stream_copy(void* to, const void* from, std::size_t bytes) {
  std::size_t done = 0;
#if defined(__x86_64__)
  if (bytes >= 32 * kKiB) {
    constexpr std::size_t kLine = 64;
    constexpr std::size_t kLookAhead = 2048;
    done = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    std::memcpy(to, from, done);
    auto* target = reinterpret_cast<__m128i*>(static_cast<std::byte*>(to) + done);
    const auto* source =
        reinterpret_cast<const __m128i*>(static_cast<const std::byte*>(from) + done);
    for (; done + kLine <= bytes; done += kLine) {
      __builtin_prefetch(static_cast<const std::byte*>(from) + std::min(done + kLookAhead, bytes));
      for (std::size_t part = 0; part < kLine / sizeof(__m128i); ++part) {
        _mm_stream_si128(target++, _mm_loadu_si128(source++));
      }
    }
    _mm_sfence();  // Ordinary release stores do not order these.
  }
#endif
  if (done < bytes) {
    std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, bytes - done);
  }
}

}  // namespace roundel::detail
