// Times packing and unpacking beside a device-to-device copy of as many bytes, and checks them.
//
// usage: pack_cuda REPEATS ELEMENTS...

#include <algorithm>
#include <chrono>
#include <functional>

#include <fmt/format.h>

#include "nccl/collectives/packer.hpp"
#include "nccl/runtime/cuda.hpp"

namespace {

using namespace roundel::nccl;

constexpr int kRounds = 5;

std::byte* allocate(std::size_t bytes, int value) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "cudaMalloc");
  check(cudaMemsetAsync(data, value, bytes, nullptr), "cudaMemsetAsync");
  return static_cast<std::byte*>(data);
}

double seconds_for(int repeats, const std::function<void()>& enqueue) {
  const auto start = std::chrono::steady_clock::now();
  for (int repeat = 0; repeat < repeats; ++repeat) enqueue();
  check(cudaStreamSynchronize(nullptr), "cudaStreamSynchronize");
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}

bool holds(const roundel_piece& piece, int value) {
  std::vector<unsigned char> bytes(piece.bytes);
  check(cudaMemcpyAsync(bytes.data(), piece.output, piece.bytes, cudaMemcpyDeviceToHost, nullptr),
        "cudaMemcpyAsync");
  check(cudaStreamSynchronize(nullptr), "cudaStreamSynchronize");
  return std::count(bytes.begin(), bytes.end(), value) == std::ssize(bytes);
}

int mark_of(std::size_t tensor) { return static_cast<int>(1 + tensor % 255); }

int run(int repeats, const std::vector<std::string>& counts) {
  std::vector<roundel_piece> pieces;
  for (const std::string& count : counts) {
    const std::size_t bytes = std::stoul(count) * sizeof(float);
    pieces.push_back({allocate(bytes, mark_of(pieces.size())), allocate(bytes, 0), bytes});
  }
  const FusedView fused({pieces.data(), pieces.size()}, 1);
  const std::size_t bytes = fused.all().size();
  std::byte* const buffer = allocate(bytes, 0);
  std::byte* const other = allocate(bytes, 0);
  Packer packer;
  const std::vector<std::pair<const char*, std::function<void()>>> contenders{
      {"copy",
       [&] {
         check(cudaMemcpyAsync(other, buffer, bytes, cudaMemcpyDeviceToDevice, nullptr),
               "cudaMemcpyAsync");
       }},
      {"pack",
       [&] {
         packer.gather(fused, fused.all(), buffer);
         packer.launch_in(nullptr);
       }},
      {"unpack", [&] {
         packer.scatter(buffer, fused, fused.all());
         packer.launch_in(nullptr);
       }}};
  std::vector<std::vector<double>> times(contenders.size());
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t index = 0; index < contenders.size(); ++index)
      times[index].push_back(seconds_for(repeats, contenders[index].second));
  }
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    if (!holds(pieces[index], mark_of(index))) throw std::runtime_error("a tensor came back wrong");
  }
  for (std::size_t index = 0; index < contenders.size(); ++index) {
    std::sort(times[index].begin(), times[index].end());
    const double seconds = times[index][kRounds / 2];
    fmt::print("{:6} {:9.1f} GB/s, {:.2f} of the copy's\n", contenders[index].first,
               static_cast<double>(bytes) / seconds / 1e9, times.front()[kRounds / 2] / seconds);
  }
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) throw std::invalid_argument("usage: pack_cuda REPEATS ELEMENTS...");
  return run(std::max(std::stoi(argv[1]), 1), {argv + 2, argv + argc});
} catch (const std::exception& error) {
  fmt::print(stderr, "pack_cuda: {}\n", error.what());
  return 1;
}
