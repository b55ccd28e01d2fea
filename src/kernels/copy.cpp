#include "kernels/copy.hpp"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/processor.hpp"
#include "util/byte_count.hpp"
#include "util/time.hpp"

namespace roundel::detail {
namespace {

constexpr std::size_t kLeastStreamed = 32 * kKiB;
/// One copy in this many uses the other method (cached or streaming), to measure its speed.
constexpr unsigned kTrialPeriod = 128;
/// Bypassing the cache also slows the reader, so it must be this many times as fast.
constexpr double kLeastGain = 1.5;

}  // namespace

// Beyond 2 KiB memcpy uses the string instruction. AMD's is several times slower between places
// that are not aligned alike, such as a staging buffer and a large block from malloc.
void cached_copy(void* to, const void* from, std::size_t bytes) {
  const bool aligned_alike =
      (reinterpret_cast<std::uintptr_t>(from) ^ reinterpret_cast<std::uintptr_t>(to)) % 32 == 0;
  const std::size_t step = !aligned_alike && runs_on_amd() ? 2 * kKiB : bytes;
  for (std::size_t at = 0; at < bytes; at += step) {
    std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at,
                std::min(step, bytes - at));
  }
}

// On AMD, writing a cache line that a core on another chiplet has read is slower than writing to
// memory. Within one chiplet it is much faster. Threads migrate, and a virtual machine hides their
// position, so this times both kinds of copy.
void copy_for_other_cores(void* to, const void* from, std::size_t bytes) {
  if (bytes < kLeastStreamed || !runs_on_amd()) return cached_copy(to, from, bytes);
  thread_local struct {
    unsigned copies = 0;
    bool streams = false;
    double cost = 0;
  } last;
  const bool streams = last.streams != (++last.copies % kTrialPeriod == 2);
  const Time start = steady_time();
  (streams ? stream_copy : cached_copy)(to, from, bytes);
  const double cost = static_cast<double>((steady_time() - start).count()) *
                      (streams ? kLeastGain : 1) / static_cast<double>(bytes);
  if (streams == last.streams || cost < last.cost) last = {last.copies, streams, cost};
}

void stream_copy(void* to, const void* from, std::size_t bytes) {
  std::size_t done = 0;
#if defined(__x86_64__)
  if (bytes >= kLeastStreamed) {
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
