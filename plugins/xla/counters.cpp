#include "xla/counters.hpp"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <string>

namespace roundel::xla {
namespace {

/// Through the driver, which XLA has loaded, so that this library needs no CUDA.
void set_on_gpu(void* place, std::int32_t value, void* stream) {
  using Memset = int (*)(void*, unsigned, std::size_t, void*);
  static const auto kMemset = [] {
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    return driver == nullptr ? nullptr
                             : reinterpret_cast<Memset>(dlsym(driver, "cuMemsetD32Async"));
  }();
  if (kMemset == nullptr || kMemset(place, value, 1, stream) != 0)
    throw Failure(XLA_FFI_Error_Code_INTERNAL, "roundel: CUDA's cuMemsetD32Async has failed");
}

}  // namespace

std::int32_t& counter(std::uint32_t number) {
  static std::array<std::int32_t, 1024> counters{};
  return counters.at(number % counters.size());
}

void count(const Frame& frame) {
  const std::uint32_t number = std::stoul(std::string(frame.attribute("counter")));
  const std::int32_t value = ++std::atomic_ref(counter(number));
  const roundel_tensor output = frame.outputs().at(0);
  if (output.device_type == ROUNDEL_CPU) {
    *static_cast<std::int32_t*>(output.data) = value;
  } else {
    set_on_gpu(output.data, value, frame.stream());
  }
}

}  // namespace roundel::xla
