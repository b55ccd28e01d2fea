// For tests that handle streams and device memory themselves, on the stand-in.
#pragma once

#include <vector>

#include "stand_in/controls.hpp"
#include "support/job.hpp"
#include "support/thread_job.hpp"

namespace roundel::test {

using Floats = std::vector<float>;

class OnStandIn : public testing::Test {
 protected:
  void SetUp() override {
    stand_in::reset();
    allocations_ = stand_in::controls().allocations;
  }
  void TearDown() override {
    EXPECT_EQ(stand_in::controls().communicators, 0);
    EXPECT_EQ(stand_in::controls().registrations, 0);
    EXPECT_EQ(stand_in::controls().nonblocking_communicators > 0,
              stand_in::controls().forces_nonblocking);
    stand_in::reset();
  }

  /// Rank r's GPU is r. `change` may alter each rank's settings.
  static void run(
      int ranks, const std::function<void(const roundel::Engine&)>& body,
      const std::function<void(detail::Config&)>& change = [](detail::Config&) {}) {
    const auto config = [&](int) {
      auto settings = detail::Config::from_environment();
      change(settings);
      return settings;
    };
    ThreadJob{std::vector(ranks, 0), config}.run(
        [&](const Engine& engine) { body(engine.plain()); });
  }

  [[nodiscard]] int new_allocations() const {
    return stand_in::controls().allocations - allocations_;
  }

 private:
  int allocations_ = 0;
};

/// Makes the GPU current, and returns a new stream on it.
inline Device new_stream(int gpu) {
  cudaStream_t stream = nullptr;
  cudaSetDevice(gpu);
  cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0);
  return {DeviceType::Cuda, gpu, stream};
}

inline cudaStream_t stream_of(Device device) { return static_cast<cudaStream_t>(device.stream); }

/// The values arrive in the order of the device's stream. The last owner frees the memory at once.
inline Tensor produce(Device device, const Floats& values) {
  void* data = nullptr;
  const std::size_t bytes = values.size() * sizeof(float);
  cudaMalloc(&data, bytes);
  cudaMemcpyAsync(data, values.data(), bytes, cudaMemcpyHostToDevice, stream_of(device));
  return {data, DType::Float32, {std::ssize(values)}, device, {data, stand_in::free_at_once}};
}

/// Nothing if the GPU has failed.
inline Floats consume(const Tensor& tensor, Device device) {
  Floats values(byte_size(tensor) / sizeof(float));
  cudaMemcpyAsync(values.data(), tensor.data, byte_size(tensor), cudaMemcpyDeviceToHost,
                  stream_of(device));
  return cudaStreamSynchronize(stream_of(device)) == cudaSuccess ? values : Floats{};
}

inline Tensor view(const Tensor& tensor, std::int64_t first, std::int64_t count) {
  return {
      static_cast<float*>(tensor.data) + first, tensor.dtype, {count}, tensor.device, tensor.owner};
}

}  // namespace roundel::test
