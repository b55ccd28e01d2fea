// Memory that is registered with NCCL, and outputs from the program's allocator.

#include <thread>

#include "device/gpus.hpp"
#include "roundel/roundel.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using stand_in::controls;
using Plain = const roundel::Engine&;
using Registered = OnStandIn;
using Outputs = OnStandIn;

constexpr std::int64_t kLength = 100;

void fill(const Tensor& tensor, float value) {
  const Floats values(tensor.shape.front(), value);
  cudaMemcpyAsync(tensor.data, values.data(), byte_size(tensor), cudaMemcpyHostToDevice,
                  stream_of(tensor.device));
}

Tensor registered(Plain engine, Device device) {
  const Tensor tensor =
      engine.empty_registered({kLength}, DType::Float32, device).value_or(Tensor{});
  fill(tensor, 1.0F + engine.rank());
  return tensor;
}

Floats sum(Plain engine, const Tensor& tensor, AllreduceOptions options = {}) {
  options.op = ReduceOp::Sum;
  return consume(engine.allreduce(tensor, options).wait(), tensor.device);
}

void await(auto&& condition) {
  while (!condition()) std::this_thread::sleep_for(1ms);
}

TEST_F(Registered, IsRegisteredOnceAndReducedWithoutACopy) {
  run(2, [](Plain engine) {
    const Tensor tensor = registered(engine, new_stream(engine.rank()));
    EXPECT_EQ(sum(engine, tensor), Floats(kLength, 3));
    EXPECT_EQ(sum(engine, tensor, {.postscale = 0.5}), Floats(kLength, 3));
    EXPECT_EQ(sum(engine, view(tensor, 0, 10)), Floats(10, 6));
    EXPECT_EQ(controls().registrations, 2);
    engine.barrier().wait();
  });
  EXPECT_EQ(controls().registered_calls, 6);
  EXPECT_EQ(controls().copied_bytes, 0);
  EXPECT_EQ(new_allocations(), 0);
}

TEST_F(Registered, StaysInPlaceHoweverManyAreFused) {
  run(2, [](Plain engine) {
    const Device device = new_stream(engine.rank());
    std::vector<Tensor> tensors(20);
    for (Tensor& tensor : tensors) tensor = registered(engine, device);
    engine.grouped_allreduce(tensors).wait();
    for (const Tensor& tensor : tensors) EXPECT_EQ(consume(tensor, device), Floats(kLength, 1.5));
  });
  EXPECT_EQ(controls().registered_calls, 40);
  EXPECT_EQ(controls().copied_bytes, 0);
}

// The stand-in fails a call whose memory is not registered alike on all ranks.
TEST_F(Registered, IsOrdinaryMemoryUnlessAllRanksReduceItsStart) {
  run(2, [](Plain engine) {
    const Device device = new_stream(engine.rank());
    const Tensor own = registered(engine, device);
    EXPECT_EQ(sum(engine, own), Floats(kLength, 3));
    const Tensor ordinary = produce(device, Floats(kLength, 3));
    const Tensor& either = engine.rank() == 0 ? own : ordinary;
    EXPECT_EQ(sum(engine, either), Floats(kLength, 6));
    fill(own, 1);
    EXPECT_EQ(sum(engine, view(own, engine.rank() * 4L, 10)), Floats(10, 2));
    fill(own, 1);
    EXPECT_EQ(consume(engine.allreduce(own, either).wait(), device), Floats(kLength, 1));
    EXPECT_EQ(consume(engine.broadcast(either).wait(), device), Floats(kLength, 1));
    EXPECT_EQ(consume(engine.allgather(either).wait(), device), Floats(2 * kLength, 1));
    EXPECT_EQ(consume(engine.alltoall(either).wait(), device), Floats(kLength, 1));
    EXPECT_EQ(consume(engine.reducescatter(either).wait(), device), Floats(kLength / 2, 1));
  });
  EXPECT_EQ(controls().registered_calls, 2);
}

TEST_F(Registered, TakesEveryOpAndCompression) {
  run(2, [](Plain engine) {
    const Tensor tensor = registered(engine, new_stream(engine.rank()));
    const auto reduced = [&](AllreduceOptions options) {
      return consume(engine.allreduce(tensor, std::move(options)).wait(), tensor.device);
    };
    EXPECT_EQ(reduced({.op = ReduceOp::Max}), Floats(kLength, 2));
    EXPECT_EQ(reduced({.op = ReduceOp::Adasum}), Floats(kLength, 2));
    EXPECT_EQ(sum(engine, tensor, {.compression = Compression::Float16}), Floats(kLength, 4));
  });
}

TEST_F(Registered, ServesTheRanksThatHaveNotJoined) {
  run(3, [](Plain engine) {
    const Tensor tensor = registered(engine, new_stream(engine.rank()));
    EXPECT_EQ(sum(engine, tensor), Floats(kLength, 6));
    if (engine.rank() < 2) {
      EXPECT_EQ(sum(engine, tensor), Floats(kLength, 12));
    }
    engine.join().wait();
    fill(tensor, 1);
    EXPECT_EQ(sum(engine, tensor), Floats(kLength, 3));
  });
  EXPECT_EQ(controls().registered_calls, 8);
}

TEST_F(Registered, IsFreedOnceTheGpuHasFinishedWithIt) {
  run(2, [](Plain engine) {
    const Device device = new_stream(engine.rank());
    const Tensor copy = produce(device, Floats(kLength, 0));
    sum(engine, copy);
    const int allocations = controls().allocations;
    engine.barrier().wait();
    {
      const Tensor tensor = registered(engine, device);
      sum(engine, tensor);
      cudaMemcpyAsync(copy.data, tensor.data, byte_size(copy), cudaMemcpyDeviceToDevice,
                      stream_of(device));
    }
    await([&] { return controls().registrations == 0 && controls().allocations == allocations; });
    EXPECT_EQ(consume(copy, device), Floats(kLength, 3));
    engine.barrier().wait();
  });
}

TEST_F(Registered, IsNotGivenWhereItCannotHelp) {
  const auto gets_none = [](Plain engine) {
    EXPECT_FALSE(engine.empty_registered({1 << 20}, DType::Float32, new_stream(engine.rank())));
  };
  run(1, gets_none);
  run(2, gets_none, [](detail::Config& config) { config.register_buckets = false; });
  run(2, gets_none, [](detail::Config& config) { config.reproducible = true; });
  controls().lacks_mappings = true;
  run(2, gets_none);
  stand_in::reset();
  controls().lacks_multicast = true;
  run(2, gets_none);
  stand_in::reset();
  controls().largest_allocation = 3 << 20;
  run(2, gets_none);
  EXPECT_EQ(new_allocations(), 0);
}

/// Allocates in a stream of its own, which it leaves with a late write to the memory.
struct Allocator {
  Device own;
  std::atomic<int> held{0};
  std::atomic<bool> is_full{false};
  std::chrono::milliseconds delay{0};
  roundel_allocator table{this, allocate, release};

  static void* allocate(void* context, roundel_tensor* tensor, std::uint64_t bytes, void** stream) {
    auto& self = *static_cast<Allocator*>(context);
    std::this_thread::sleep_for(self.delay);
    if (self.is_full) return nullptr;
    cudaSetDevice(tensor->device_index);
    cudaMallocAsync(&tensor->data, bytes + 1, stream_of(self.own));
    *stream = self.own.stream;
    ++self.held;
    return tensor->data;
  }
  static void release(void* context, void* handle) {
    stand_in::free_at_once(handle);
    --static_cast<Allocator*>(context)->held;
  }

  [[nodiscard]] Device device() const {
    Device device = new_stream(own.index);
    device.allocator = &table;
    return device;
  }
};

TEST_F(Outputs, ComeFromTheAllocatorAndWaitForItsStream) {
  run(2, [](Plain engine) {
    Allocator allocator{new_stream(engine.rank())};
    const Device device = allocator.device();
    const float own = 1.0F + engine.rank();
    {
      const Tensor uneven = produce(device, Floats(1 + engine.rank(), own));
      const Tensor pair = produce(device, {own, 10 * own});
      const roundel::Work gathered = engine.grouped_allgather({uneven, pair});
      const roundel::Work exchanged = engine.alltoall(pair, {.splits = {2, 0}});
      const roundel::Work scattered = engine.reducescatter(pair, {.op = ReduceOp::Sum});
      EXPECT_EQ(consume(gathered.wait_all()[0], device), (Floats{1, 2, 2}));
      EXPECT_EQ(consume(gathered.wait_all()[1], device), (Floats{1, 10, 2, 20}));
      EXPECT_EQ(consume(exchanged.wait(), device), (own == 1 ? Floats{1, 10, 2, 20} : Floats{}));
      EXPECT_EQ(consume(scattered.wait(), device), Floats{own == 1 ? 3.0F : 30.0F});
      EXPECT_EQ(allocator.held, 4);
    }
    await([&] { return allocator.held == 0; });
  });
}

TEST_F(Outputs, OutliveAWorkThatNobodyWaitsFor) {
  run(2, [](Plain engine) {
    Allocator allocator{new_stream(engine.rank())};
    const Device device = allocator.device();
    const Tensor input = produce(device, {1});
    std::ignore = engine.allgather(input);
    EXPECT_EQ(sum(engine, produce(device, {1})), Floats{2});
    await([&] { return allocator.held == 0; });
  });
}

TEST_F(Outputs, FailOnlyOnTheRankWithoutMemory) {
  run(2, [](Plain engine) {
    Allocator allocator{new_stream(engine.rank())};
    allocator.is_full = engine.rank() == 1;
    const Tensor input = produce(allocator.device(), {1});
    try {
      EXPECT_EQ(consume(engine.allgather(input).wait(), input.device), (Floats{1, 1}));
      EXPECT_EQ(engine.rank(), 0);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::OutOfMemory);
      EXPECT_THAT(error.what(), testing::HasSubstr("GPU 1 has no memory for an output of 8"));
    }
    EXPECT_EQ(sum(engine, input), Floats{2});
    await([&] { return allocator.held == 0; });
  });
}

TEST_F(Outputs, MayBeAllocatedWhileTheProgramCapturesAGraph) {
  static constexpr roundel_allocator kPlain{
      nullptr,
      [](void*, roundel_tensor* tensor, std::uint64_t bytes, void**) {
        return cudaMalloc(&tensor->data, bytes) == cudaSuccess ? tensor->data : nullptr;
      },
      [](void*, void* handle) { stand_in::free_at_once(handle); }};
  run(2, [](Plain engine) {
    Device device = new_stream(engine.rank());
    device.allocator = &kPlain;
    const Tensor input = produce(device, {1});
    sum(engine, input);
    engine.barrier().wait();
    controls().captured_stream = stream_of(new_stream(engine.rank()));
    EXPECT_EQ(consume(engine.allgather(input).wait(), device), (Floats{2, 2}));
  });
}

TEST_F(Outputs, KeepTheEngineAliveWhileTheAllocatorBlocks) {
  run(
      2,
      [](Plain engine) {
        Allocator allocator{new_stream(engine.rank())};
        allocator.delay = engine.rank() * 3s;
        const Tensor input = produce(allocator.device(), {1});
        EXPECT_EQ(consume(engine.allgather(input).wait(), input.device), (Floats{1, 1}));
        await([&] { return allocator.held == 0; });
      },
      [](detail::Config& config) { config.peer_timeout = 2s; });
}

}  // namespace
}  // namespace roundel::test
