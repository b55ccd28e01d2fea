#include <nccl.h>

#include <latch>
#include <thread>

#include "device/gpus.hpp"
#include "support/faulty_transport.hpp"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using stand_in::controls;
using Gpus = OnStandIn;
using Plain = const roundel::Engine&;

void expect_usable(Plain engine) {
  const Device device = new_stream(engine.rank());
  const Tensor tensor = produce(device, {1});
  engine.allreduce(tensor, {.op = ReduceOp::Sum}).wait();
  EXPECT_EQ(consume(tensor, device), Floats(1, engine.size()));
}

TEST_F(Gpus, RefuseTwoRanksOnOne) {
  run(3, [](Plain engine) {
    const Tensor tensor = produce(new_stream(engine.rank() % 2), {1});
    EXPECT_THAT(
        [&] { engine.allreduce(tensor, {"w"}).wait(); },
        throws(ErrorCode::Mismatch,
               "'w' cannot complete: ranks 0 and 2 use the same GPU. Give each rank its own"));
    EXPECT_EQ(consume(tensor, tensor.device), Floats{1});
    engine.barrier().wait();
  });
}

TEST_F(Gpus, RefuseATensorElsewhere) {
  run(1, [](Plain engine) {
    expect_usable(engine);
    const auto refused = [&](const std::vector<Tensor>& tensors, const std::string& text) {
      EXPECT_THAT([&] { return engine.grouped_allreduce(tensors); },
                  throws(ErrorCode::InvalidArgument, text));
    };
    refused({produce(new_stream(5), {1})}, "is on GPU 5, but this rank has used GPU 0");
    Tensor tensor = produce(new_stream(0), {1, 2});
    refused({tensor, engine.empty({1}, DType::Float32)}, "and another on the host");
    refused({{static_cast<char*>(tensor.data) + 1, tensor.dtype, {1}, tensor.device}},
            "aligned to 4");
    controls().captured_stream = stream_of(tensor.device);
    refused({tensor}, "a CUDA graph cannot capture a collective");
    controls().captured_stream = nullptr;
    expect_usable(engine);
  });
}

TEST_F(Gpus, NameTheRanksThatUseTheHost) {
  run(2, [](Plain engine) {
    const Tensor tensor =
        engine.rank() == 0 ? engine.empty({1}, DType::Float32) : produce(new_stream(1), {1});
    EXPECT_THAT(
        [&] { engine.allreduce(tensor).wait(); },
        throws(ErrorCode::Mismatch, "device is cpu on rank 0 but cuda on rank 1: move the"));
    expect_usable(engine);
  });
}

TEST_F(Gpus, GoOnAfterRunningOutOfMemory) {
  run(2, [](Plain engine) {
    const Tensor tensor = produce(new_stream(engine.rank()), Floats(1000, 1));
    const auto starved = [&](const std::string& text) {
      engine.barrier().wait();
      controls().largest_allocation = 100;
      EXPECT_THAT([&] { engine.allgather(tensor).wait(); }, throws(ErrorCode::OutOfMemory, text));
      engine.barrier().wait();
      controls().largest_allocation = 1 << 30;
      expect_usable(engine);
    };
    starved("the fusion buffer of 2 MiB: out of memory. The framework may hold it all");
    starved("an output of 7.812 KiB: out of memory");
  });
}

TEST_F(Gpus, SayWhatIsMissing) {
  const auto fails = [](int gpu, const std::string& plugin, const std::string& text) {
    float value = 0;
    const Tensor tensor{&value, DType::Float32, {}, {DeviceType::Cuda, gpu}};
    run(
        1,
        [&](Plain engine) {
          EXPECT_THAT([&] { return engine.allreduce(tensor); }, throws(ErrorCode::System, text));
        },
        [&](detail::Config& config) { config.cuda_plugin = plugin; });
  };
  fails(0, "", "libroundel_nccl.so' is missing: install the CUDA Toolkit and NCCL");
  fails(0, "libm.so.6", "undefined symbol: roundel_backend_for");
  fails(99, detail::Config::from_environment().cuda_plugin,
        "choosing GPU 99: invalid device ordinal. Check CUDA_VISIBLE_DEVICES");
}

TEST_F(Gpus, StopWhenTheNetworkFails) {
  std::latch queued(2);
  run(2, [&](Plain engine) {
    expect_usable(engine);
    const Device device = new_stream(engine.rank());
    if (engine.rank() == 0) controls().held_stream = stream_of(device);
    const Tensor tensor = produce(device, {1});
    engine.allreduce(tensor).wait();
    // A barrier of the engine's could still be open on one rank when the other breaks the network.
    queued.arrive_and_wait();
    if (engine.rank() == 0) controls().broken_gpu = 1;
    // No stream hangs, and none goes on with an unfinished sum.
    EXPECT_EQ(consume(tensor, device), Floats{});
    EXPECT_THAT(
        [&] { engine.barrier().wait(); },
        testing::ThrowsMessage<Error>(testing::HasSubstr(
            "the engine of rank 1 failed: NCCL failed in the background: a network error")));
  });
}

/// Runs two ranks, which stop hearing each other once `cut` is set.
void run_until_cut(const std::atomic<bool>& cut, const std::function<void(Plain)>& body) {
  using Fault = FaultyTransport::Fault;
  const auto config = [](int) {
    auto settings = detail::Config::from_environment();
    settings.peer_timeout = 2s;
    return settings;
  };
  const auto wrap = [&](ThreadJob::Transport inner) {
    return std::make_unique<FaultyTransport>(std::move(inner),
                                             [&] { return cut ? Fault::CutOff : Fault::None; });
  };
  ThreadJob{{0, 1}, config, wrap}.run([&](const Engine& engine) { body(engine.plain()); });
}

TEST_F(Gpus, StopWhenAPeerIsLostOnlyIfAStreamWaits) {
  std::atomic<bool> cut = false;
  std::latch queued(2);
  run_until_cut(cut, [&](Plain engine) {
    expect_usable(engine);
    const Device device = new_stream(engine.rank());
    const Tensor weights = produce(device, {7});
    if (engine.rank() == 1) controls().held_stream = stream_of(device);
    const Tensor tensor = produce(device, {1});
    const roundel::Work work = engine.allreduce(tensor);
    EXPECT_TRUE(work.wait_for(1h));
    if (engine.rank() == 1) work.wait();
    queued.arrive_and_wait();
    cut = true;
    EXPECT_THAT([&] { engine.barrier().wait(); },
                throws(ErrorCode::Shutdown, "is frozen, dead or cut off"));
    EXPECT_EQ(consume(weights, device), engine.rank() == 1 ? Floats{} : Floats{7});
    EXPECT_THAT([&] { work.wait(); },
                throws(ErrorCode::Shutdown, "before the device had finished"));
  });
}

TEST_F(Gpus, GiveUpOnACallThatWaitsForALostPeer) {
  for (const bool is_connected : {false, true}) {
    stand_in::reset();
    std::atomic<bool> cut = false;
    std::latch ready(2);
    std::jthread cutter([&] {
      while (controls().blocked_calls == 0) std::this_thread::sleep_for(1ms);
      cut = true;
    });
    run_until_cut(cut, [&](Plain engine) {
      if (is_connected) expect_usable(engine);
      ready.arrive_and_wait();
      controls().unconnected_gpu = 1;
      const Device device = new_stream(engine.rank());
      const roundel::Work work = engine.allreduce(produce(device, {1}));
      if (engine.rank() == 0) return static_cast<void>(work.wait_for(1h));
      EXPECT_THAT([&] { work.wait(); }, throws(ErrorCode::Shutdown, "is frozen, dead or cut off"));
      EXPECT_EQ(consume(produce(device, {7}), device), Floats{7});
    });
    // The init that was left behind now returns, and its communicator must be aborted.
    controls().broken_gpu = 1;
    controls().unconnected_gpu = -1;
    while (controls().communicators > 0) std::this_thread::sleep_for(1ms);
  }
}

TEST_F(Gpus, ReportAStreamThatNeverComes) {
  run(
      2,
      [](Plain engine) {
        expect_usable(engine);
        const Device device = new_stream(engine.rank());
        if (engine.rank() == 0) controls().held_stream = stream_of(device);
        const Tensor tensor = produce(device, {1});
        engine.allreduce(tensor, {"w"}).wait();
        EXPECT_EQ(consume(tensor, device), Floats{});
        EXPECT_THAT([&] { engine.barrier().wait(); },
                    testing::ThrowsMessage<Error>(
                        testing::HasSubstr("the device has not finished allreduce 'w' after")));
      },
      [](detail::Config& config) { config.stall_timeout = 3s; });
}

// The other tests rely on this behaviour of the stand-in.
TEST_F(Gpus, OfTheStandInFailRanksThatCallInDifferentOrders) {
  controls().forces_nonblocking = true;
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  std::atomic<int> failed = 0;
  const auto as_rank = [&](int rank) {
    const Tensor tensor = produce(new_stream(rank), {1, 2});
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = nullptr;
    const auto await_other_than = [&](ncclResult_t state) {
      for (const ncclResult_t first = state; state == first;) ncclCommGetAsyncError(comm, &state);
      return state;
    };
    await_other_than(ncclCommInitRankConfig(&comm, 2, id, rank, &config));
    for (const int count : {1 + rank, 2 - rank}) {
      await_other_than(ncclAllReduce(tensor.data, tensor.data, count, ncclFloat, ncclSum, comm,
                                     stream_of(tensor.device)));
    }
    const std::jthread consumer([&] { cudaStreamSynchronize(stream_of(tensor.device)); });
    EXPECT_EQ(await_other_than(ncclSuccess), ncclInvalidUsage);
    for (++failed; failed < 2;) std::this_thread::yield();
    ncclCommAbort(comm);
  };
  const std::jthread other(as_rank, 1);
  as_rank(0);
}

}  // namespace
}  // namespace roundel::test
