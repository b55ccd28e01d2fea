#include <unistd.h>

#include <fstream>
#include <map>

#include <gmock/gmock.h>

#include "os/cgroup.hpp"
#include "os/slurm.hpp"
#include "roundel/error.hpp"

namespace roundel::detail {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Slurm, ExpandsHosts) {
  EXPECT_THAT(expand_slurm_hosts("n[08-10,012],gpu,m[9-10]"),
              ElementsAre("n08", "n09", "n10", "n012", "gpu", "m9", "m10"));
  EXPECT_THAT(expand_slurm_hosts("r[1-2]n[3,5].ib"),
              ElementsAre("r1n3.ib", "r1n5.ib", "r2n3.ib", "r2n5.ib"));
  EXPECT_THAT(expand_slurm_hosts("n[4294967295]"), ElementsAre("n4294967295"));
  EXPECT_EQ(expand_slurm_hosts("n[1-65536]").size(), 65536);
}

TEST(Slurm, SaysWhatIsWrongWithHosts) {
  const std::map<std::string, std::string> causes{{"", "a name is missing"},
                                                  {"a,,b", "a name is missing"},
                                                  {"n[1-2", "do not pair up"},
                                                  {"n1]", "do not pair up"},
                                                  {"n[[1]]", "do not pair up"},
                                                  {"n[]", "rising ranges"},
                                                  {"n[3-1]", "rising ranges"},
                                                  {"n[1-]", "rising ranges"},
                                                  {"n[a-c]", "rising ranges"},
                                                  {"n[0-4294967295]", "more than 65536 hosts"},
                                                  {"n[1-65536],m", "more than 65536 hosts"},
                                                  {"r[1-300]n[1-300]", "more than 65536 hosts"},
                                                  {std::string(254, 'n'), "more than 253 letters"}};
  for (const auto& entry : causes) {
    EXPECT_THAT([&] { expand_slurm_hosts(entry.first); },
                ThrowsMessage<Error>(HasSubstr(entry.second)))
        << entry.first;
  }
}

TEST(Slurm, ExpandsCounts) {
  EXPECT_THAT(expand_slurm_counts("4(x2),3"), ElementsAre(4, 4, 3));
  for (const char* list : {"", "4,", "-1", "4(x)", "4(x0)", "4(x2", "(x2)", "4(x99999)"}) {
    EXPECT_THROW(expand_slurm_counts(list), Error) << list;
  }
}

std::optional<double> quota_with(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "cgroups-" + std::to_string(getpid());
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  const std::optional<double> quota = cpu_quota(root);
  std::filesystem::remove_all(root);
  return quota;
}

TEST(Cgroup, TakesTheLeastQuotaAlongThePathInV2) {
  std::map<std::string, std::string> files{
      {"proc/self/cgroup", "0::/pod/box/task"},
      {"proc/self/mountinfo", "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"},
      {"sys/fs/cgroup/other/cpu.max", "100000 100000"},
      {"sys/fs/cgroup/pod/box/task/cpu.max", "max 100000"}};
  EXPECT_EQ(quota_with(files), std::nullopt);
  files["sys/fs/cgroup/pod/box/cpu.max"] = "800000 100000";
  EXPECT_EQ(quota_with(files), 8);
  files["sys/fs/cgroup/pod/cpu.max"] = "125000 50000";
  EXPECT_EQ(quota_with(files), 2.5);
}

TEST(Cgroup, ReadsV1WhereOnlyTheContainersPartIsMounted) {
  std::map<std::string, std::string> files{
      {"proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n0::/"},
      {"proc/self/mountinfo",
       "31 20 0:27 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
       "32 20 0:28 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"},
      {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"},
      {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1"}};
  EXPECT_EQ(quota_with(files), std::nullopt);
  files["sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us"] = "300000";
  EXPECT_EQ(quota_with(files), 3);
}

}  // namespace
}  // namespace roundel::detail
