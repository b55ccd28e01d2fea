#include <array>
#include <cctype>
#include <map>

#include <mpi.h>

#include "roundel/roundel.h"
#include "roundel/roundel.hpp"
#include "support/job.hpp"
#include "support/values.hpp"

namespace roundel::test {
namespace {

using testing::HasSubstr;

roundel_status finish(roundel_work* work) {
  const roundel_status status = roundel_work_wait(work, nullptr);
  roundel_work_free(work);
  return status;
}

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(roundel_init(), ROUNDEL_OK);
    ASSERT_EQ(roundel_rank(&rank_), ROUNDEL_OK);
    ASSERT_EQ(roundel_size(&size_), ROUNDEL_OK);
  }

  std::int32_t rank_ = -1;
  std::int32_t size_ = -1;
  roundel_work* work_ = nullptr;
  roundel_options options_ = ROUNDEL_OPTIONS_INIT;
};

TEST_F(CApi, SharesTheEngineAndTheConstantsOfTheCppApi) {
  EXPECT_EQ(roundel_abi_version(), ROUNDEL_ABI_VERSION);
  EXPECT_EQ(roundel_version(), version());
  const std::map<roundel_status (*)(std::int32_t*), int> queries{
      {roundel_rank, engine().rank()},
      {roundel_local_rank, engine().local_rank()},
      {roundel_local_size, engine().local_size()},
      {roundel_cross_rank, engine().cross_rank()},
      {roundel_cross_size, engine().cross_size()}};
  for (const auto& [query, expected] : queries) {
    std::int32_t value = -1;
    EXPECT_EQ(query(&value), ROUNDEL_OK);
    EXPECT_EQ(value, expected);
  }

  std::string names;
  for (const int dtype :
       {ROUNDEL_BOOL, ROUNDEL_INT8, ROUNDEL_INT16, ROUNDEL_INT32, ROUNDEL_INT64, ROUNDEL_UINT8,
        ROUNDEL_UINT16, ROUNDEL_UINT32, ROUNDEL_UINT64, ROUNDEL_FLOAT16, ROUNDEL_BFLOAT16,
        ROUNDEL_FLOAT32, ROUNDEL_FLOAT64, ROUNDEL_COMPLEX64, ROUNDEL_COMPLEX128}) {
    names.append(to_string(static_cast<DType>(dtype))).append(" ");
  }
  for (const int op :
       {ROUNDEL_AVERAGE, ROUNDEL_SUM, ROUNDEL_ADASUM, ROUNDEL_MIN, ROUNDEL_MAX, ROUNDEL_PRODUCT}) {
    names.append(to_string(static_cast<ReduceOp>(op))).append(" ");
  }
  EXPECT_EQ(names,
            "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 "
            "float64 complex64 complex128 Average Sum Adasum Min Max Product ");
}

TEST_F(CApi, AllreduceAgreesWithMpi) {
  const std::int64_t count = 30'000;
  roundel_tensor tensor{};
  roundel_buffer* buffer = nullptr;
  ASSERT_EQ(roundel_empty(&count, 1, ROUNDEL_INT64, &tensor, &buffer), ROUNDEL_OK);
  const Tensor view{tensor.data, DType::Int64, {count}};
  EXPECT_TRUE(engine().in_arena(view));
  for (const auto& [op, mpi_op] : {std::pair{ROUNDEL_SUM, MPI_SUM}, {ROUNDEL_MIN, MPI_MIN}}) {
    fill(view, [&](std::size_t index) { return scramble(rank_, index) >> 4; });
    std::vector<std::int64_t> expected(count);
    MPI_Allreduce(view.data, expected.data(), count, MPI_INT64_T, mpi_op, MPI_COMM_WORLD);
    options_.op = op;
    ASSERT_EQ(roundel_allreduce(&tensor, nullptr, &options_, &work_), ROUNDEL_OK);
    EXPECT_EQ(finish(work_), ROUNDEL_OK);
    EXPECT_TRUE(holds(view, [&](std::size_t index) { return expected[index]; }));
  }
  roundel_buffer_free(buffer);
}

TEST_F(CApi, BroadcastsGathersAndWaits) {
  std::int32_t copy = -1;
  const roundel_tensor input{&rank_, nullptr, 0, ROUNDEL_INT32, ROUNDEL_CPU, 0};
  const roundel_tensor output{&copy, nullptr, 0, ROUNDEL_INT32, ROUNDEL_CPU, 0};
  options_.root = size_ - 1;
  ASSERT_EQ(roundel_broadcast(&input, &output, &options_, &work_), ROUNDEL_OK);
  EXPECT_EQ(finish(work_), ROUNDEL_OK);
  EXPECT_EQ(copy, size_ - 1);

  ASSERT_EQ(roundel_allgather(&input, nullptr, nullptr, &work_), ROUNDEL_OK);
  for (std::int32_t ended = 0; ended == 0;) {
    ASSERT_EQ(roundel_work_wait_for(work_, 1'000'000, &ended), ROUNDEL_OK);
  }
  roundel_tensor gathered{};
  ASSERT_EQ(roundel_work_wait(work_, &gathered), ROUNDEL_OK);
  ASSERT_EQ(gathered.shape[0], size_);
  EXPECT_TRUE(holds({gathered.data, DType::Int32, {size_}}, [](std::size_t i) { return i; }));
  roundel_work_free(work_);
}

TEST_F(CApi, AlltoallAndReducescatterAgreeWithMpi) {
  const std::int64_t count = 3L * size_;
  const Tensor values = make_tensor(DType::Int32, {count}, noise(rank_));
  const roundel_tensor input{values.data, &count, 1, ROUNDEL_INT32, ROUNDEL_CPU, 0};
  const Tensor expected = make_tensor(DType::Int32, {count}, 0);
  roundel_tensor output{};

  MPI_Alltoall(values.data, 3, MPI_INT32_T, expected.data, 3, MPI_INT32_T, MPI_COMM_WORLD);
  const std::vector<std::int64_t> splits(size_, 3);
  options_.splits = splits.data();
  options_.split_count = size_;
  ASSERT_EQ(roundel_alltoall(&input, nullptr, &options_, &work_), ROUNDEL_OK);
  ASSERT_EQ(roundel_work_wait(work_, &output), ROUNDEL_OK);
  EXPECT_TRUE(same_bits({output.data, DType::Int32, {output.shape[0]}}, expected));
  const std::int64_t* received = nullptr;
  std::int32_t members = 0;
  ASSERT_EQ(roundel_work_received_splits(work_, &received, &members), ROUNDEL_OK);
  EXPECT_EQ(std::vector(received, received + members), splits);
  roundel_work_free(work_);

  MPI_Reduce_scatter_block(values.data, expected.data, 3, MPI_INT32_T, MPI_SUM, MPI_COMM_WORLD);
  options_.op = ROUNDEL_SUM;
  const std::array group{input, input};
  ASSERT_EQ(roundel_grouped_reducescatter(group.data(), nullptr, 2, &options_, &work_), ROUNDEL_OK);
  ASSERT_EQ(roundel_work_output(work_, 1, &output), ROUNDEL_OK);
  EXPECT_TRUE(same_bits({output.data, DType::Int32, {output.shape[0]}}, part_of(expected, 0, 3)));
  EXPECT_EQ(roundel_work_output(work_, 2, &output), ROUNDEL_INVALID_ARGUMENT);
  roundel_work_free(work_);
}

TEST_F(CApi, CompressesWithinAProcessSetAndJoins) {
  float value = 257;
  const roundel_tensor tensor{&value, nullptr, 0, ROUNDEL_FLOAT32, ROUNDEL_CPU, 0};
  options_.ranks = &rank_;
  options_.rank_count = 1;
  options_.op = ROUNDEL_SUM;
  options_.compression = ROUNDEL_AS_BFLOAT16;
  ASSERT_EQ(roundel_allreduce(&tensor, nullptr, &options_, &work_), ROUNDEL_OK);
  EXPECT_EQ(finish(work_), ROUNDEL_OK);
  EXPECT_EQ(value, 256);
  ASSERT_EQ(roundel_join(&work_), ROUNDEL_OK);
  EXPECT_EQ(finish(work_), ROUNDEL_OK);
}

TEST_F(CApi, StartsAmongSomeRanksOrOnACommunicator) {
  const auto restart = [](const std::vector<std::int32_t>& ranks, const std::int32_t* comm) {
    engine().barrier().wait();
    shutdown();
    ASSERT_EQ(roundel_init_among(ranks.data(), std::ssize(ranks), comm), ROUNDEL_OK);
  };
  std::vector<std::int32_t> alike;
  for (int rank = size_ - 1; rank >= 0; --rank) {
    if (rank % 2 == rank_ % 2) alike.push_back(rank);
  }
  restart(alike, nullptr);
  const Work gathered = engine().allgather({&rank_, DType::Int32});
  EXPECT_TRUE(same_bits(gathered.wait(), {alike.data(), DType::Int32, {std::ssize(alike)}}));

  MPI_Comm halves = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank_ % 2, rank_, &halves);
  const auto handle = MPI_Comm_c2f(halves);
  restart({}, &handle);
  MPI_Comm_free(&halves);
  EXPECT_EQ(engine().rank(), rank_ / 2);
  EXPECT_EQ(engine().size(), alike.size());
  restart({}, nullptr);
  EXPECT_EQ(engine().size(), size_);
}

TEST_F(CApi, TurnsErrorsIntoStatuses) {
  roundel_tensor tensor{&rank_, nullptr, 0, 256 + ROUNDEL_INT32, ROUNDEL_CPU, 0};
  EXPECT_EQ(roundel_allreduce(&tensor, nullptr, nullptr, &work_), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_THAT(roundel_last_error(), HasSubstr("259 is not a dtype"));
  EXPECT_EQ(roundel_allgather(nullptr, nullptr, nullptr, &work_), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_THAT(roundel_last_error(), HasSubstr("'input' is NULL"));
  const roundel_options zeroed{};
  EXPECT_EQ(roundel_barrier(&zeroed, &work_), ROUNDEL_INVALID_ARGUMENT);
  EXPECT_THAT(roundel_last_error(), HasSubstr("ROUNDEL_OPTIONS_INIT"));

  tensor.dtype = ROUNDEL_INT32;
  options_.root = rank_;
  ASSERT_EQ(roundel_broadcast(&tensor, nullptr, &options_, &work_), ROUNDEL_OK);
  EXPECT_EQ(finish(work_), size_ > 1 ? ROUNDEL_MISMATCH : ROUNDEL_OK);
}

TEST_F(CApi, StartsAgainAfterShutdown) {
  for (int repeat = 0; repeat < 3; ++repeat) {
    ASSERT_EQ(roundel_barrier(nullptr, &work_), ROUNDEL_OK);
    EXPECT_EQ(finish(work_), ROUNDEL_OK);
    EXPECT_EQ(roundel_shutdown(), ROUNDEL_OK);
    EXPECT_EQ(roundel_is_initialized(), 0);
    EXPECT_EQ(roundel_barrier(nullptr, &work_), ROUNDEL_NOT_INITIALIZED);
    EXPECT_THAT(roundel_last_error(), HasSubstr("call init() first"));
    ASSERT_EQ(roundel_init(), ROUNDEL_OK);
  }
}

}  // namespace
}  // namespace roundel::test
