// The fuzzer's seeds, and the inputs with which it broke something.

#include <filesystem>
#include <fstream>

#include <gtest/gtest.h>

#include "fuzz/parsers.hpp"
#include "roundel/error.hpp"

namespace roundel::test {
namespace {

TEST(Parsers, TakeGoodInputsAndRefuseTheOthers) {
  for (const auto& [name, parse] : parsers()) {
    const std::filesystem::path folder = std::filesystem::path(ROUNDEL_INPUTS) / name;
    for (const auto& file : std::filesystem::directory_iterator(folder)) {
      std::ifstream stream(file.path(), std::ios::binary);
      const std::string input(std::istreambuf_iterator<char>(stream), {});
      if (file.path().filename().string().starts_with("good")) {
        EXPECT_NO_THROW(parse(input)) << file;
      } else {
        EXPECT_THROW(parse(input), Error) << file;
      }
    }
  }
}

}  // namespace
}  // namespace roundel::test
