// The orders of events that real jobs show only now and then.

#include "launcher/job/failure_tracker.hpp"

#include <gmock/gmock.h>

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;
using detail::EventType;
using detail::StatusEvent;
using testing::HasSubstr;

class FailureTrackerTest : public testing::Test {
 protected:
  static JobSpec two_hosts() {
    JobSpec spec;
    spec.hosts = {{"a", 2}, {"b", 2}};
    spec.peer_timeout_ns = Time(30s).count();
    return spec;
  }

  void start() {
    for (int rank = 0; rank < 4; ++rank) {
      tell(rank, EventType::Started);
      tell(rank, EventType::InMpi);
    }
  }
  void tell(int rank, EventType type, int value = 0, const char* text = "") {
    failure_tracker_.take({type, rank, value, text}, now_);
  }
  void pass(Time time, std::initializer_list<int> heard) {
    for (const Time end = now_ + time; now_ < end;) {
      now_ += 1s;
      for (const int rank : heard) tell(rank, EventType::Alive);
      failure_tracker_.tick(now_);
    }
  }
  [[nodiscard]] std::string last_line() const { return failure_tracker_.root_cause().lines.back(); }

  FailureTracker failure_tracker_{two_hosts(), 10s};
  Time now_{};
};

TEST_F(FailureTrackerTest, VictimsThatExitFirstAreNotBlamed) {
  start();
  for (const int victim : {0, 1}) {
    tell(victim, EventType::PeerFailed, 3);
    tell(victim, EventType::Exited, 1);
  }
  EXPECT_TRUE(failure_tracker_.expects_status());
  tell(3, EventType::Exited, 7);
  EXPECT_EQ(last_line(), "rank 3 on host b failed first: it exited with status 7");
  EXPECT_EQ(failure_tracker_.root_cause().status, 7);
}

TEST_F(FailureTrackerTest, TheMajorityWinsAcrossABrokenLink) {
  start();
  tell(2, EventType::Lost, 0, "rank 0 is cut off");
  for (const int rank : {0, 1}) tell(rank, EventType::Lost, 2, "rank 2 is cut off");
  EXPECT_EQ(last_line(), "rank 2 on host b failed first: it was lost: rank 2 is cut off");
}

TEST_F(FailureTrackerTest, ASilentHostIsNamedWhenMpiGivesUpFirst) {
  start();
  pass(20s, {0, 1});
  tell(0, EventType::Lost, -1, "MPI_Isend failed");
  tell(1, EventType::Lost, 0, "the engine of rank 0 failed");
  EXPECT_THAT(last_line(), HasSubstr("rank 2 on host b failed first: it has been silent for 20"));
}

TEST_F(FailureTrackerTest, AnErrorThatWasGotOverDoesNotCount) {
  start();
  tell(0, EventType::PeerFailed, 1);
  for (const int rank : {0, 1}) tell(rank, EventType::InMpi);
  EXPECT_FALSE(failure_tracker_.has_failed());
  tell(0, EventType::Exited, 2);
  EXPECT_THAT(last_line(), HasSubstr("rank 0 on host a"));
}

TEST_F(FailureTrackerTest, SilenceFailsAJobThatDoesNotCommunicate) {
  start();
  pass(30s, {0, 1});
  EXPECT_FALSE(failure_tracker_.has_failed());
  pass(1s, {0, 1});
  EXPECT_THAT(last_line(), HasSubstr("rank 2 on host b failed first: it has been silent for 31 s"));
}

TEST_F(FailureTrackerTest, ALostHostIsNamedByItsFirstRank) {
  start();
  pass(1s, {0, 1, 2});
  pass(30s, {0, 1});
  EXPECT_THAT(last_line(), HasSubstr("rank 2 on host b failed first: it has been silent for 30 s"));
}

TEST_F(FailureTrackerTest, AJobThatIsStoppedAsAWholeHasNotFailed) {
  start();
  for (int rank = 0; rank < 4; ++rank) tell(rank, EventType::Stopped, SIGSTOP);
  pass(100s, {0, 1, 2, 3});
  EXPECT_FALSE(failure_tracker_.has_failed());
  for (const int rank : {0, 2, 3}) tell(rank, EventType::Stopped, 0);
  pass(31s, {0, 1, 2, 3});
  EXPECT_THAT(last_line(), HasSubstr("rank 1 on host a failed first: it was stopped"));
}

TEST_F(FailureTrackerTest, MpiexecEndingWellWhileRanksRunIsAFailure) {
  start();
  failure_tracker_.take_end_of_mpiexec(0);
  ASSERT_TRUE(failure_tracker_.has_failed());
  EXPECT_EQ(failure_tracker_.root_cause().status, 1);
}

TEST(StatusEvents, SurviveAnyCutAndTextBetweenThem) {
  // A rank's output that looks like a status event stays text.
  const std::string inner = StatusEvent{EventType::Exited, 1, 3}.encode();
  const std::string stream = "ssh says " + StatusEvent{EventType::Stdout, 2, 0, inner}.encode() +
                             "hello" + StatusEvent{EventType::Killed, 5, SIGKILL}.encode();
  for (std::size_t cut = 0; cut <= stream.size(); ++cut) {
    detail::StatusEventReader reader;
    std::string other;
    std::vector<StatusEvent> events;
    for (const std::string& piece : {stream.substr(0, cut), stream.substr(cut)}) {
      reader.feed(piece);
      while (const auto event = reader.next(other)) events.push_back(*event);
    }
    EXPECT_EQ(other, "ssh says hello");
    EXPECT_THAT(events,
                testing::ElementsAre(testing::FieldsAre(EventType::Stdout, 2, 0, inner),
                                     testing::FieldsAre(EventType::Killed, 5, SIGKILL, "")));
  }
}

}  // namespace
}  // namespace roundel::launcher
