#include "bench/check.hpp"

#include <algorithm>
#include <chrono>
#include <span>
#include <thread>
#include <vector>

#include "transport/mpi/mpi_calls.hpp"
#include "util/byte_count.hpp"

namespace roundel::bench {

using detail::Mpi;
using detail::mpi;

namespace {

using namespace std::chrono_literals;

/// The ranks' inputs: whole numbers whose sums are exact in any order, so no tolerance is needed.
class Inputs {
 public:
  /// The inputs repeat with this period. It is a prime, so that a misplaced chunk gives wrong
  /// values.
  static constexpr std::size_t kPeriod = 4093;

  // bfloat16 is exact only up to 256. So under compression the ranks take the elements in turn,
  // with at most 16 of them adding to each.
  Inputs(int ranks, Compression compression)
      : ranks_(ranks),
        stride_(compression == Compression::None ? 1 : detail::divide_up(ranks, 16)),
        largest_((compression == Compression::None ? 1 << 24 : 256) /
                 detail::divide_up(ranks, stride_)) {}

  [[nodiscard]] std::int64_t at(std::size_t rank, std::size_t index) const {
    index %= kPeriod;
    if (stride_ > 1 && (rank + index) % stride_ != 0) return 0;
    std::uint64_t bits = (rank * kPeriod + index + 1) * kScrambler;
    bits = (bits ^ (bits >> 32)) * kScrambler;
    return static_cast<std::int64_t>(1 + ((bits >> 32) * largest_ >> 32));
  }

  /// One period of the sum over all ranks.
  [[nodiscard]] std::vector<std::int64_t> sums() const {
    std::vector<std::int64_t> sums(kPeriod);
    for (int rank = 0; rank < ranks_; ++rank) {
      for (std::size_t index = 0; index < kPeriod; ++index) sums[index] += at(rank, index);
    }
    return sums;
  }

 private:
  static constexpr std::uint64_t kScrambler = 0x9e3779b97f4a7c15;  // 2^64 / the golden ratio

  int ranks_;
  std::size_t stride_;
  std::uint64_t largest_;
};

template <class T>
std::int64_t count_wrong(const Problem& problem, int rank, const Inputs& inputs,
                         const Buffers& buffers, const Call& call) {
  const std::span input(static_cast<T*>(buffers.input.data), problem.inputs());
  const std::span output(static_cast<T*>(buffers.output.data), problem.outputs());
  // Overwrite the output, since another implementation may have left correct results there.
  std::fill(output.begin(), output.end(), T{-1});
  for (std::size_t i = 0; i < input.size(); ++i) input[i] = static_cast<T>(inputs.at(rank, i));
  call();

  const auto sums = reduces(problem.collective) ? inputs.sums() : std::vector<std::int64_t>{};
  const std::size_t share = problem.share();
  const auto expected = [&](std::size_t i) {
    switch (problem.collective) {
      case Collective::Allreduce: return sums[i % Inputs::kPeriod];
      case Collective::Reducescatter: return sums[(rank * share + i) % Inputs::kPeriod];
      case Collective::Allgather: return inputs.at(i / share, i % share);
      case Collective::Alltoall: return inputs.at(i / share, rank * share + i % share);
      default: return inputs.at(kBroadcastRoot, i);
    }
  };
  std::int64_t wrong = 0;
  for (std::size_t i = 0; i < output.size(); ++i) {
    wrong += output[i] != static_cast<T>(expected(i)) ? 1 : 0;
  }
  return wrong;
}

/// Every other rank sends a message after leaving the barrier, so no clocks need to agree.
std::int64_t come_late(int rank, int ranks, const Call& barrier) {
  std::vector<Mpi::Request> words;
  for (int other = 0; other < ranks; ++other) {
    if (other != rank) words.push_back(mpi().irecv(nullptr, 0, other, 0, mpi().world()));
  }
  std::int64_t early = 0;
  for (auto waited = 0ms; waited < 50ms && early < ranks - 1; waited += 5ms) {
    std::this_thread::sleep_for(5ms);
    early = std::ranges::count_if(words, [](Mpi::Request& word) { return mpi().test(word); });
  }
  barrier();
  for (const Mpi::Request word : words) detail::await_mpi(word);
  return early;
}

}  // namespace

std::int64_t count_wrong_elements(const Problem& problem, int rank, Compression compression,
                                  const Buffers& buffers, const Call& call) {
  const Inputs inputs(problem.ranks, compression);
  switch (buffers.input.dtype) {
    case DType::Float64: return count_wrong<double>(problem, rank, inputs, buffers, call);
    case DType::Int32: return count_wrong<std::int32_t>(problem, rank, inputs, buffers, call);
    case DType::Int64: return count_wrong<std::int64_t>(problem, rank, inputs, buffers, call);
    default: return count_wrong<float>(problem, rank, inputs, buffers, call);
  }
}

std::int64_t count_early_leavers(int rank, int ranks, const Call& barrier) {
  std::int64_t early = 0;
  for (const int late : {0, ranks - 1}) {
    if (rank == late) {
      early += come_late(rank, ranks, barrier);
    } else {
      barrier();
      detail::await_mpi(mpi().isend(nullptr, 0, late, 0, mpi().world()));
    }
  }
  return early;
}

}  // namespace roundel::bench
