#include "protocol/wire.hpp"

#include <gtest/gtest.h>

#include "protocol/describe.hpp"
#include "protocol/keys.hpp"
#include "roundel/error.hpp"

namespace roundel::detail {
namespace {

ReadyRequest elaborate_request() {
  const Signature signature{
      {Collective::Allgather, ReduceOp::Product, Compression::Float16, 70'000, -0.125, 1e300},
      {{DType::BFloat16, {0, 1L << 40, 3, 4, 5}}, {DType::Bool, {}}}};
  return {"näme \"\n",
          signature,
          true,
          {Time(-5), 9},
          {{3, {1L << 33}}},
          {4, 6},
          {{signature, {1, 200}}}};
}

TEST(Wire, KeepsEveryFieldOfAReadyRequest) {
  const ReadyRequest sent = elaborate_request();
  std::string message;
  append(message, sent);
  append(message, Report(ShutdownAck{}));

  std::string_view rest = message;
  const auto got = std::get<ReadyRequest>(take_report(rest));
  EXPECT_EQ(got.key, sent.key);
  EXPECT_EQ(got.signature, sent.signature);
  EXPECT_TRUE(got.in_arena);
  EXPECT_EQ(got.last.time, sent.last.time);
  EXPECT_EQ(got.absent, sent.absent);
  EXPECT_EQ(got.extents.at(0).rows.at(0), 1L << 33);
  EXPECT_EQ(got.mismatch_groups.at(0).ranks, (std::vector{1, 200}));
  EXPECT_TRUE(std::holds_alternative<ShutdownAck>(take_report(rest)));
  EXPECT_TRUE(rest.empty());
}

TEST(Wire, RefusesEveryTruncation) {
  std::string message;
  append(message, elaborate_request());
  for (std::size_t length = 0; length < message.size(); ++length) {
    std::string_view part(message.data(), length);
    EXPECT_THROW(take_report(part), Error) << length;
  }
}

TEST(Keys, SpellOutEverySetOfRanks) {
  for (unsigned bits = 1; bits < 1024; ++bits) {
    std::vector<int> ranks;
    for (int rank = 0; rank < 10; ++rank) {
      if (((bits >> rank) & 1) != 0) ranks.push_back(rank * 37);
    }
    const std::string key = scope_for(ranks) + "a]b";
    EXPECT_EQ(members_of(scope_of(key), 0), ranks);
    EXPECT_EQ(name_of(key), "a]b");
  }
  EXPECT_EQ(scope_of("[0 1 2 ]"), "");
}

TEST(Describe, ShortensRunsOfRanks) {
  EXPECT_EQ(describe_ranks({4}), "rank 4");
  EXPECT_EQ(describe_ranks({9, 0, 2, 1, 3, 7, 6}), "ranks 0-3, 6, 7, 9");
}

TEST(Describe, GivesEachDifferingFieldItsOwnGroups) {
  const Signature usual{{Collective::Allreduce}, {{DType::Float32, {2}}}};
  Signature longer = usual;
  longer.tensors[0].shape = {3};
  Signature wider = usual;
  wider.tensors[0].dtype = DType::Float64;
  EXPECT_EQ(describe_mismatch(serial_name(7), {{wider, {2}}, {usual, {0}}, {longer, {1}}}),
            "Mismatched unnamed allreduce #7: shape is [2] on ranks 0, 2 but [3] on rank 1; "
            "dtype is float32 on ranks 0, 1 but float64 on rank 2");
}

}  // namespace
}  // namespace roundel::detail
