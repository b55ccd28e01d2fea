#pragma once

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "support/engine.hpp"

namespace roundel::test {

struct Job {
  std::string name;
  /// By rank. Hosts are numbered in the order of their lowest ranks.
  std::vector<int> hosts;

  friend std::ostream& operator<<(std::ostream& out, const Job& job) { return out << job.name; }
};

/// Each test program defines run(), and instantiates the suite with its jobs.
class Conformance : public testing::TestWithParam<Job> {
 protected:
  /// Runs `body` as every rank. It must not leave early on one rank, so it uses EXPECT, not ASSERT.
  static void run(const std::function<void(const Engine&)>& body);
};

inline auto throws(ErrorCode code, const std::string& text) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(text))));
}

}  // namespace roundel::test
