#include "util/config.hpp"

#include <cstdlib>
#include <map>

#include "support/job.hpp"

namespace roundel::detail {
namespace {

Config read(const std::map<std::string, std::string>& variables) {
  const auto unset = [&](const void*) {
    for (const auto& [name, value] : variables) unsetenv(name.c_str());
  };
  const std::unique_ptr<const void, decltype(unset)> cleanup(&variables, unset);
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  return Config::from_environment();
}

TEST(Config, ReadsSizesAsPeopleWriteThem) {
  const std::map<std::string, std::size_t> sizes{{"0", 0},
                                                 {" 4096\r", 4096},
                                                 {"64k", 64 * kKiB},
                                                 {"64 MB", 64 * kMiB},
                                                 {"2GiB", 1UL << 31},
                                                 {"", 128 * kMiB}};
  for (const auto& [text, bytes] : sizes) {
    EXPECT_EQ(read({{"ROUNDEL_FUSION_THRESHOLD", text}}).fusion_threshold, bytes) << text;
  }
}

TEST(Config, TakesHorovodsNamesUnlessItsOwnAreSet) {
  const Config config = read({{"HOROVOD_LOG_LEVEL", "INFO"},
                              {"HOROVOD_FUSION_THRESHOLD", "1"},
                              {"ROUNDEL_FUSION_THRESHOLD", "2"},
                              {"ROUNDEL_SHARED_MEMORY", "Off"}});
  EXPECT_EQ(config.log_level, LogLevel::Info);
  EXPECT_EQ(config.fusion_threshold, 2);
  EXPECT_FALSE(config.shared_memory);
}

TEST(Config, ReadsTimesAndSwitchesThemOff) {
  using namespace std::chrono_literals;
  const Config config = read({{"ROUNDEL_DEADLOCK_TIMEOUT_SECONDS", "2.5"},
                              {"ROUNDEL_PEER_TIMEOUT_SECONDS", "0"},
                              {"HOROVOD_STALL_CHECK_DISABLE", "1"},
                              {"HOROVOD_TIMELINE", "DYNAMIC"}});
  EXPECT_EQ(config.deadlock_timeout, 2500ms);
  EXPECT_EQ(config.peer_timeout, 0s);
  EXPECT_EQ(config.stall_warning, 0s);
  EXPECT_EQ(config.timeline, "");
  EXPECT_EQ(read({}).deadlock_timeout, 30s);
  EXPECT_EQ(read({}).peer_timeout, 30s);
}

TEST(Config, NamesTheVariableAndTheValueThatDoNotParse) {
  const std::multimap<std::string, std::string> mistakes{
      {"HOROVOD_FUSION_THRESHOLD", "lots"},    {"ROUNDEL_ARENA_SIZE", "-1"},
      {"ROUNDEL_ARENA_SIZE", "1.5G"},          {"ROUNDEL_ARENA_SIZE", "99999999999T"},
      {"ROUNDEL_ARENA_SIZE", "4 mice"},        {"ROUNDEL_SHARED_MEMORY", "2"},
      {"ROUNDEL_LOG_LEVEL", "loud"},           {"ROUNDEL_PEER_TIMEOUT_SECONDS", "30s"},
      {"ROUNDEL_PEER_TIMEOUT_SECONDS", "nan"}, {"HOROVOD_STALL_CHECK_TIME_SECONDS", "-1"},
      {"ROUNDEL_VERIFY_EVERY", "2.5"}};
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { read({mistake}); },
                test::throws(ErrorCode::InvalidArgument, mistake.first + "='" + mistake.second));
  }
}

}  // namespace
}  // namespace roundel::detail
