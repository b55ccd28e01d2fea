// The orders of events that real jobs show only now and then.

#include "launcher/job/failure_tracker.hpp"

#include <gmock/gmock.h>

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::News;
using detail::Notice;
using testing::HasSubstr;

class RollTest : public testing::Test {
 protected:
  static Plan two_hosts() {
    Plan plan;
    plan.hosts = {{"a", 2}, {"b", 2}};
    plan.peer_timeout_ns = Time(30s).count();
    return plan;
  }

  void start() {
    for (int rank = 0; rank < 4; ++rank) {
      tell(rank, News::Started);
      tell(rank, News::InMpi);
    }
  }
  void tell(int rank, News news, int value = 0, const char* text = "") {
    roll_.take({news, rank, value, text}, now_);
  }
  void pass(Time time, std::initializer_list<int> heard) {
    for (const Time end = now_ + time; now_ < end;) {
      now_ += 1s;
      for (const int rank : heard) tell(rank, News::Alive);
      roll_.tick(now_);
    }
  }
  [[nodiscard]] std::string last_line() const { return roll_.verdict().lines.back(); }

  Roll roll_{two_hosts(), 10s};
  Time now_{};
};

TEST_F(RollTest, VictimsThatExitFirstAreNotBlamed) {
  start();
  for (const int victim : {0, 1}) {
    tell(victim, News::CutShort, 3);
    tell(victim, News::Exited, 1);
  }
  EXPECT_TRUE(roll_.expects_status());
  tell(3, News::Exited, 7);
  EXPECT_EQ(last_line(), "rank 3 on host b failed first: it exited with status 7");
  EXPECT_EQ(roll_.verdict().status, 7);
}

TEST_F(RollTest, TheMajorityWinsAcrossABrokenLink) {
  start();
  tell(2, News::Lost, 0, "rank 0 is cut off");
  for (const int rank : {0, 1}) tell(rank, News::Lost, 2, "rank 2 is cut off");
  EXPECT_EQ(last_line(), "rank 2 on host b failed first: it was lost: rank 2 is cut off");
}

TEST_F(RollTest, ASilentHostIsNamedWhenMpiGivesUpFirst) {
  start();
  pass(20s, {0, 1});
  tell(0, News::Lost, -1, "MPI_Isend failed");
  tell(1, News::Lost, 0, "the engine of rank 0 failed");
  EXPECT_THAT(last_line(), HasSubstr("rank 2 on host b failed first: it has been silent for 20"));
}

TEST_F(RollTest, AnErrorThatWasGotOverDoesNotCount) {
  start();
  tell(0, News::CutShort, 1);
  for (const int rank : {0, 1}) tell(rank, News::InMpi);
  EXPECT_FALSE(roll_.has_failed());
  tell(0, News::Exited, 2);
  EXPECT_THAT(last_line(), HasSubstr("rank 0 on host a"));
}

TEST_F(RollTest, SilenceFailsAJobThatDoesNotCommunicate) {
  start();
  pass(30s, {0, 1});
  EXPECT_FALSE(roll_.has_failed());
  pass(1s, {0, 1});
  EXPECT_THAT(last_line(), HasSubstr("rank 2 on host b failed first: it has been silent for 31 s"));
}

TEST_F(RollTest, ALostHostIsNamedByItsFirstRank) {
  start();
  pass(1s, {0, 1, 2});
  pass(30s, {0, 1});
  EXPECT_THAT(last_line(), HasSubstr("rank 2 on host b failed first: it has been silent for 30 s"));
}

TEST_F(RollTest, AJobThatIsStoppedAsAWholeHasNotFailed) {
  start();
  for (int rank = 0; rank < 4; ++rank) tell(rank, News::Stopped, SIGSTOP);
  pass(100s, {0, 1, 2, 3});
  EXPECT_FALSE(roll_.has_failed());
  for (const int rank : {0, 2, 3}) tell(rank, News::Stopped, 0);
  pass(31s, {0, 1, 2, 3});
  EXPECT_THAT(last_line(), HasSubstr("rank 1 on host a failed first: it was stopped"));
}

TEST_F(RollTest, MpiexecEndingWellWhileRanksRunIsAFailure) {
  start();
  roll_.take_end_of_mpiexec(0);
  ASSERT_TRUE(roll_.has_failed());
  EXPECT_EQ(roll_.verdict().status, 1);
}

TEST(Notices, SurviveAnyCutAndTextBetweenThem) {
  // A rank's output that looks like a notice stays text.
  const std::string inner = Notice{News::Exited, 1, 3}.encode();
  const std::string stream = "ssh says " + Notice{News::Stdout, 2, 0, inner}.encode() + "hello" +
                             Notice{News::Killed, 5, SIGKILL}.encode();
  for (std::size_t cut = 0; cut <= stream.size(); ++cut) {
    detail::NoticeReader reader;
    std::string other;
    std::vector<Notice> notices;
    for (const std::string& piece : {stream.substr(0, cut), stream.substr(cut)}) {
      reader.feed(piece);
      while (const auto notice = reader.next(other)) notices.push_back(*notice);
    }
    EXPECT_EQ(other, "ssh says hello");
    EXPECT_THAT(notices, testing::ElementsAre(testing::FieldsAre(News::Stdout, 2, 0, inner),
                                              testing::FieldsAre(News::Killed, 5, SIGKILL, "")));
  }
}

}  // namespace
}  // namespace roundel::launcher
