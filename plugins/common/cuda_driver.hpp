// The few calls into CUDA's driver that the frameworks' plugins make. The framework has loaded the
// driver, so they need not link it. Each call throws std::runtime_error if it fails.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::plugin::cuda {

/// CUDA's number for the GPU of this thread's context. The frameworks' own numbers count only the
/// GPUs that the program has left visible.
std::int32_t current_device();

void* current_context();

/// Makes a context current on this thread, for as long as it lives.
class InContext {
 public:
  explicit InContext(void* context);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();

 private:
  void* outer_;
};

void set(std::int32_t* place, std::int32_t value, void* stream);

/// Blocks until the stream has finished the copy.
void copy_to_host(void* to, const void* from, std::size_t bytes, void* stream);

}  // namespace roundel::plugin::cuda
