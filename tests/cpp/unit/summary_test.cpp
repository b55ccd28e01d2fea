#include "launcher/job/summary.hpp"

#include <gtest/gtest.h>

#include "engine/monitor/time_account.hpp"

namespace roundel::detail {
namespace {

using namespace std::chrono_literals;
using launcher::Summary;

std::string report_at(TimeAccount& account, Time now) {
  const std::optional<TimeReport> report = account.take_report(now, 1s);
  return report ? report->encode() : "none";
}

TEST(TimeAccount, WaitsUntilTheLastRankSubmitsAndThenCommunicates) {
  TimeAccount account(0, 3, 100s);
  Operation operation;
  account.note_wait(operation, false, 101s, 104s);
  operation.last = {106s, 2};
  account.note_wait(operation, true, 104s, 108s);
  account.note_wait(operation, true, 109s, 109s);
  EXPECT_EQ(report_at(account, 110s), "3 2 5 2 5");
}

TEST(TimeAccount, ALaterReportCorrectsOneFromTheMiddleOfAWait) {
  TimeAccount account(0, 2, 0s);
  Operation operation;
  account.note_wait(operation, false, 1s, 4s);
  EXPECT_EQ(report_at(account, 4s), "1 0 3 -1 0");
  EXPECT_EQ(report_at(account, 4500ms), "none");
  operation.last = {2s, 1};
  account.note_wait(operation, true, 4s, 5s);
  EXPECT_EQ(report_at(account, 5s), "0 3 -2 1 1");
}

TEST(TimeAccount, TheLastRankOnlyCommunicates) {
  TimeAccount account(1, 2, 0s);
  Operation operation;
  operation.last = {3s, 1};
  account.note_wait(operation, true, 2s, 4s);
  EXPECT_EQ(report_at(account, 5s), "3 2 0 -1 0");
}

TEST(TimeAccount, CountsNoTimeTwiceAndNoneBeforeALaterSubmission) {
  TimeAccount account(0, 2, 0s);
  Operation first;
  Operation second;
  first.last = second.last = {7s, 1};
  account.note_submission(4s);
  account.note_wait(first, true, 1s, 8s);
  account.note_wait(second, true, 5s, 9s);
  EXPECT_EQ(report_at(account, 10s), "5 2 3 1 3");
}

TEST(TimeAccount, AFailedOperationIsAWaitForNoRank) {
  TimeAccount account(1, 2, 0s);
  Operation operation;
  operation.error.emplace(ErrorCode::Mismatch, "deadlock");
  account.note_wait(operation, true, 1s, 31s);
  EXPECT_EQ(report_at(account, 32s), "2 0 30 -1 0");
}

TEST(Summary, AddsUpARanksReports) {
  Summary summary;
  summary.add(1, TimeReport::decode("9 0.99 0.01 0 0.01"));
  summary.add(0, TimeReport::decode("2 0.5 3 1 1"));
  summary.add(0, TimeReport::decode("2 0.5 2 2 2"));
  const launcher::Words lines = summary.lines();
  ASSERT_EQ(lines.size(), 4);
  EXPECT_EQ(lines[2], "     0      10.0        40%            10%      50%  rank 2");
  EXPECT_EQ(lines[3], "     1      10.0        90%            10%       0%");
}

TEST(Summary, ShowsTheExtremesOfManyRanks) {
  Summary summary;
  for (int rank = 0; rank < 100; ++rank)
    summary.add(rank, {.computing = 1, .waiting = rank == 50 ? 0.0 : 1.0 + rank});
  const launcher::Words lines = summary.lines();
  ASSERT_EQ(lines.size(), 19);
  EXPECT_TRUE(lines[9].starts_with("    50 ")) << lines[9];
  EXPECT_TRUE(lines[17].starts_with("    99 ")) << lines[17];
  EXPECT_TRUE(lines[18].ends_with("84 lie between"));
}

}  // namespace
}  // namespace roundel::detail
