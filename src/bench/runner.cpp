#include "bench/runner.hpp"

#include <algorithm>
#include <memory>

#include "bench/gpu.hpp"
#include "transport/mpi/library/mpi.hpp"
#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::bench {

using detail::Mpi;
using detail::mpi;

namespace {

Tensor on_heap(std::size_t elements, DType dtype) {
  auto bytes = std::make_shared<std::vector<std::byte>>(elements * size_of(dtype));
  return {bytes->data(), dtype, {static_cast<std::int64_t>(elements)}, {}, bytes};
}

Tensor in_arena(const Engine& engine, std::size_t elements, DType dtype) {
  Tensor tensor = engine.empty({static_cast<std::int64_t>(elements)}, dtype);
  int placed = engine.in_arena(tensor) ? 1 : 0;
  mpi().allreduce(&placed, 1, DType::Int32, Mpi::Op::Min, mpi().world());
  if (placed == 0) {
    detail::fail(ErrorCode::OutOfMemory,
                 "{} do not fit the arena: raise ROUNDEL_ARENA_SIZE, or give --only roundel,mpi",
                 detail::format_byte_count(byte_size(tensor)));
  }
  std::fill_n(static_cast<std::byte*>(tensor.data), byte_size(tensor), std::byte{});
  return tensor;
}

/// The buffers hold zeros, so repeated in-place sums do not change them.
Buffers make_buffers(const Problem& problem, auto&& allocate) {
  const Tensor input = allocate(problem.inputs());
  return {input, problem.in_place() ? input : allocate(problem.outputs())};
}

/// Returns the parts in reverse order, so that they must be gathered like separately allocated
/// tensors.
std::vector<Tensor> cut(const Tensor& whole, std::int64_t parts) {
  std::vector<Tensor> tensors;
  const std::int64_t elements = whole.shape.front();
  for (std::int64_t part = parts; part-- > 0;) {
    const std::int64_t first = elements * part / parts;
    tensors.push_back({static_cast<std::byte*>(whole.data) + first * size_of(whole.dtype),
                       whole.dtype,
                       {elements * (part + 1) / parts - first},
                       whole.device,
                       whole.owner});
  }
  return tensors;
}

Call call_of(Implementation implementation, const Engine& engine, const Options& options,
             const Problem& problem, const Buffers& buffers) {
  const Compression compression = options.compression_of(problem.collective);
  if (implementation < Implementation::Mpi) {
    return options.tensors == 1
               ? roundel_call(engine, problem.collective, buffers, compression)
               : roundel_call(engine, cut(buffers.input, options.tensors), compression);
  }
  const auto peer_call = [&](const Problem& part, const Buffers& own) {
    return implementation == Implementation::Mpi ? mpi_call(part, own)
                                                 : open_gpu(engine).nccl_call(part, own);
  };
  if (options.tensors == 1) return peer_call(problem, buffers);
  std::vector<Call> calls;
  for (const Tensor& tensor : cut(buffers.input, options.tensors)) {
    const Problem part(problem.collective, tensor.shape.front(), problem.ranks);
    calls.push_back(peer_call(part, {tensor, tensor}));
  }
  return [calls] {
    for (const Call& call : calls) call();
  };
}

/// A run ends when the GPU has finished.
void move_to(Gpu& gpu, const Buffers& in_gpu_memory, Runner& runner) {
  runner.call = [&gpu, enqueue = runner.call] {
    enqueue();
    gpu.synchronize();
  };
  runner.checked_call = [&gpu, in_gpu_memory, on_host = runner.buffers, call = runner.call] {
    gpu.copy(on_host.output, in_gpu_memory.output);
    gpu.copy(on_host.input, in_gpu_memory.input);
    call();
    gpu.copy(in_gpu_memory.output, on_host.output);
  };
}

}  // namespace

std::vector<Runner> make_runners(const Engine& engine, const Options& options,
                                 const Problem& problem) {
  const Buffers ordinary =
      make_buffers(problem, [&](std::size_t count) { return on_heap(count, options.dtype); });
  Gpu* const gpu = options.device == DeviceType::Cpu ? nullptr : &open_gpu(engine);
  const auto from_gpu = [&](std::size_t count) { return gpu->allocate(count, options.dtype); };
  const auto from_arena = [&](std::size_t count) { return in_arena(engine, count, options.dtype); };
  const Buffers in_gpu_memory = gpu == nullptr ? Buffers{} : make_buffers(problem, from_gpu);
  std::vector<Runner> runners;
  for (const Implementation implementation : options.implementations_of(problem.collective)) {
    const Buffers buffers =
        implementation == Implementation::Arena ? make_buffers(problem, from_arena) : ordinary;
    const Call call =
        call_of(implementation, engine, options, problem, gpu == nullptr ? buffers : in_gpu_memory);
    const Call barrier = implementation == Implementation::Mpi
                             ? mpi_call({Collective::Barrier, 0, problem.ranks})
                             : roundel_call(engine, Collective::Barrier);
    runners.push_back({implementation, buffers, barrier, call, call});
    if (gpu != nullptr) move_to(*gpu, in_gpu_memory, runners.back());
  }
  return runners;
}

}  // namespace roundel::bench
