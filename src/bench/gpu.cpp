#include "bench/gpu.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "roundel/roundel.h"
#include "transport/mpi/library/mpi.hpp"
#include "util/config.hpp"
#include "util/fail.hpp"

namespace roundel::bench {

Gpu& open_gpu(const Engine& engine) {
  std::filesystem::path path = detail::Config::from_environment().cuda_plugin;
  if (path.empty()) {
    Dl_info library{};
    dladdr(roundel_version(), &library);
    path = std::filesystem::path(library.dli_fname).replace_filename("libroundel_bench_cuda.so");
  }
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library == nullptr ? nullptr : dlsym(library, "roundel_bench_open_gpu");
  if (entry == nullptr) {
    detail::fail(ErrorCode::System,
                 "--device cuda needs a build with the CUDA Toolkit and NCCL: {}", dlerror());
  }
  const auto share = [](void* bytes, int count) {
    detail::mpi().bcast(bytes, count, DType::UInt8, 0, detail::mpi().world());
  };
  static Gpu* const gpu =
      reinterpret_cast<OpenGpu*>(entry)(engine.rank(), engine.size(), engine.local_rank(), share);
  return *gpu;
}

}  // namespace roundel::bench
