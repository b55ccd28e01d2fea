#include "support/random_call.hpp"

#include <algorithm>
#include <numeric>

namespace roundel::test {
namespace {

/// Mostly small, so that many fuse; now and then past every slot and piece.
std::int64_t random_count(Random& random) {
  const std::int64_t bits = random.one_in(40) ? 15 + random.below(5) : random.below(13);
  return random.below(std::int64_t{1} << bits);
}

DType random_dtype(Random& random, ReduceOp op) {
  if (op != ReduceOp::Average && random.one_in(13)) return DType::Bool;
  return random.one_in(2) ? random.one_of(kFloats) : random.one_of(kIntegers);
}

}  // namespace

RandomCall::RandomCall(Random& random, std::string name, int ranks, int joined)
    : name_(std::move(name)),
      kind_(random.one_in(2) ? Kind::Allreduce : static_cast<Kind>(random.below(7))),
      op_(random.one_of(kOps)),
      in_place_(random.one_in(2)),
      in_arena_(random.one_in(3) ? ~0ULL : random.below(1 << ranks)),
      members_(ranks) {
  std::iota(members_.begin(), members_.end(), 0);
  if (random.one_in(3)) {
    random.shuffle(members_);
    members_.resize(1 + random.below(ranks));
    set_ = ProcessSet(members_);
    std::ranges::sort(members_);
  }
  present_ = members_;
  std::erase(present_, joined);
  if (present_.empty()) return;
  root_ = random.one_of(present_);
  if (kind_ == Kind::Mismatch && present_.size() == 1) kind_ = Kind::Barrier;
  // An average is not exact in 16 bits.
  if (op_ != ReduceOp::Average && random.one_in(4)) {
    compression_ = random.one_in(2) ? Compression::Float16 : Compression::BFloat16;
  }
  if (kind_ == Kind::Barrier) return;
  const bool is_group = kind_ != Kind::Alltoall && random.one_in(4);
  for (auto parts = is_group ? 2 + random.below(4) : 1; parts > 0; --parts) {
    const std::int64_t width = random.one_in(2) ? 1 : random.below(9);
    parts_.push_back({random_dtype(random, op_), random_count(random) / std::max(width, 1L), width,
                      static_cast<int>(random.below(1'000'000))});
  }
}

bool RandomCall::involves(int rank) const { return std::ranges::count(present_, rank) > 0; }

bool RandomCall::reduces() const {
  return kind_ == Kind::Allreduce || kind_ == Kind::Reducescatter;
}

std::int64_t RandomCall::position_of(int rank) const {
  return std::ranges::find(members_, rank) - members_.begin();
}

std::int64_t RandomCall::rows_between(const Part& part, int sender, int receiver) const {
  const std::uint64_t most = part.rows / members_.size();
  return static_cast<std::int64_t>(scramble(part.salt + sender, receiver) % (most + 1));
}

std::int64_t RandomCall::input_rows(const Part& part, int rank) const {
  if (kind_ == Kind::Mismatch) return part.rows + (rank == root_ ? 1 : 0);
  if (kind_ == Kind::Allgather) return rows_between(part, rank, 0);
  if (kind_ != Kind::Alltoall) return part.rows;
  std::int64_t rows = 0;
  for (const int receiver : members_) rows += rows_between(part, rank, receiver);
  return rows;
}

RankValues RandomCall::values_of(const Part& part) const {
  return [values = small_values(part.dtype, reduces() ? op_ : ReduceOp::Sum), salt = part.salt](
             int rank, std::size_t index) { return values(rank + salt, index); };
}

Tensor RandomCall::input_of(const Part& part, const Engine& engine) const {
  const std::vector shape{input_rows(part, engine.rank()), part.width};
  const Values values = of_rank(values_of(part), engine.rank());
  if (((in_arena_ >> engine.rank()) & 1) == 0) return make_tensor(part.dtype, shape, values);
  return fill(engine.empty(shape, part.dtype), values);
}

Work RandomCall::submit(const Engine& engine) const {
  Engine::Tensors inputs;
  for (const Part& part : parts_) inputs.push_back(input_of(part, engine));
  const Engine::Tensors outputs = in_place_ ? inputs : Engine::Tensors{};
  const AllreduceOptions reduction{
      .name = name_, .op = op_, .compression = compression_, .process_set = set_};
  switch (kind_) {
    case Kind::Allreduce:
    case Kind::Mismatch: return engine.grouped_allreduce(inputs, outputs, reduction);
    case Kind::Reducescatter: return engine.grouped_reducescatter(inputs, {}, reduction);
    case Kind::Broadcast: return engine.grouped_broadcast(inputs, outputs, {name_, root_, set_});
    case Kind::Allgather: return engine.grouped_allgather(inputs, {}, {name_, set_});
    case Kind::Barrier: return engine.barrier({name_, set_});
    case Kind::Alltoall: break;
  }
  AlltoallOptions options{.name = name_, .process_set = set_};
  for (const int receiver : members_) {
    options.splits.push_back(rows_between(parts_.front(), engine.rank(), receiver));
  }
  return engine.alltoall(inputs.front(), options);
}

std::vector<RandomCall::Run> RandomCall::sources_of(const Part& part, int rank) const {
  if (kind_ == Kind::Allreduce || kind_ == Kind::Broadcast) return {{root_, 0, part.rows}};
  const std::int64_t position = position_of(rank);
  if (kind_ == Kind::Reducescatter) {
    const auto [share, rest] = std::div(part.rows, std::ssize(members_));
    return {
        {root_, position * share + std::min(position, rest), share + (position < rest ? 1 : 0)}};
  }
  std::vector<Run> runs;
  for (const int sender : present_) {
    Run& run = runs.emplace_back(Run{sender, 0, input_rows(part, sender)});
    if (kind_ == Kind::Allgather) continue;
    run.rows = rows_between(part, sender, rank);
    for (const int earlier : std::span(members_).first(position)) {
      run.first += rows_between(part, sender, earlier);
    }
  }
  return runs;
}

Values RandomCall::reduction_of(const Part& part) const {
  const bool averages = op_ == ReduceOp::Average;
  const RankValues by_position = [this, values = values_of(part)](int at, std::size_t index) {
    return values(present_[at], index);
  };
  const Values result =
      reduced(by_position, static_cast<int>(present_.size()), averages ? ReduceOp::Sum : op_);
  return [=, divisor = averages ? members_.size() : 1](std::size_t index) {
    return result(index) / divisor;
  };
}

testing::AssertionResult RandomCall::check_part(const Part& part, const Tensor& output,
                                                int rank) const {
  const std::vector<Run> runs = sources_of(part, rank);
  std::int64_t rows = 0;
  for (const Run& run : runs) rows += run.rows;
  if (output.dtype != part.dtype || output.shape != std::vector{rows, part.width}) {
    return testing::AssertionFailure() << "the shape is " << testing::PrintToString(output.shape);
  }
  rows = 0;
  for (const Run& run : runs) {
    const Values source = reduces() ? reduction_of(part) : of_rank(values_of(part), run.rank);
    const auto result = holds(part_of(output, rows * part.width, run.rows * part.width),
                              [&](std::size_t at) { return source(run.first * part.width + at); });
    if (!result) return result;
    rows += run.rows;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult RandomCall::check(const Work& work, int rank) const {
  const auto failure = [&] {
    return testing::AssertionFailure()
           << name_ << ", of kind " << static_cast<int>(kind_) << " and " << to_string(op_) << ": ";
  };
  std::span<const Tensor> outputs;
  try {
    outputs = work.wait_all();
  } catch (const Error& error) {
    if (kind_ != Kind::Mismatch || error.code() != ErrorCode::Mismatch) {
      return failure() << error.what();
    }
    return testing::AssertionSuccess();
  }
  if (kind_ == Kind::Mismatch) return failure() << "the shapes differ, and it passed";
  for (std::size_t index = 0; index < parts_.size(); ++index) {
    const auto result = check_part(parts_[index], outputs[index], rank);
    if (!result) return failure() << result.message();
  }
  return testing::AssertionSuccess();
}

}  // namespace roundel::test
