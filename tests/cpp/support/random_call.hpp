// A collective with random arguments. Ranks that draw from equal generators get the same one.
#pragma once

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "support/engine.hpp"
#include "support/values.hpp"

namespace roundel::test {

class Random {
 public:
  explicit Random(std::uint64_t seed) : bits_(seed) {}

  std::int64_t below(std::int64_t bound) { return static_cast<std::int64_t>(bits_() % bound); }
  bool one_in(int times) { return below(times) == 0; }
  auto one_of(const auto& choices) { return choices[below(std::ssize(choices))]; }
  void shuffle(auto& items) { std::shuffle(items.begin(), items.end(), bits_); }

 private:
  std::mt19937_64 bits_;
};

class RandomCall {
 public:
  /// `joined` is a rank that submits nothing, or -1.
  RandomCall(Random& random, std::string name, int ranks, int joined);

  [[nodiscard]] bool involves(int rank) const;
  [[nodiscard]] Work submit(const Engine& engine) const;
  /// Waits, and compares every element with what plain loops give.
  [[nodiscard]] testing::AssertionResult check(const Work& work, int rank) const;

 private:
  enum class Kind : std::uint8_t {
    Allreduce,
    Reducescatter,
    Broadcast,
    Allgather,
    Alltoall,
    Barrier,
    Mismatch,
  };
  struct Part {
    DType dtype;
    std::int64_t rows;
    std::int64_t width;
    int salt;
  };
  /// Some rows of a rank's input.
  struct Run {
    int rank;
    std::int64_t first;
    std::int64_t rows;
  };

  [[nodiscard]] bool reduces() const;
  [[nodiscard]] std::int64_t position_of(int rank) const;
  [[nodiscard]] std::int64_t rows_between(const Part& part, int sender, int receiver) const;
  [[nodiscard]] std::int64_t input_rows(const Part& part, int rank) const;
  [[nodiscard]] RankValues values_of(const Part& part) const;
  [[nodiscard]] Tensor input_of(const Part& part, const Engine& engine) const;
  [[nodiscard]] std::vector<Run> sources_of(const Part& part, int rank) const;
  [[nodiscard]] Values reduction_of(const Part& part) const;
  [[nodiscard]] testing::AssertionResult check_part(const Part& part, const Tensor& output,
                                                    int rank) const;

  std::string name_;
  Kind kind_;
  ReduceOp op_;
  Compression compression_ = Compression::None;
  bool in_place_;
  /// A bit for each rank.
  std::uint64_t in_arena_;
  std::vector<int> members_;
  /// The members that have not joined.
  std::vector<int> present_;
  ProcessSet set_;
  int root_ = 0;
  std::vector<Part> parts_;
};

}  // namespace roundel::test
