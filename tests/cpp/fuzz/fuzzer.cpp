// libFuzzer's entry point. The variable FUZZED names the parser.

#include <cstdlib>

#include "fuzz/parsers.hpp"
#include "roundel/error.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  static const char* const name = std::getenv("FUZZED");
  static const auto parse = roundel::test::parsers().at(name == nullptr ? "" : name);
  try {
    parse({data, size});
  } catch (const roundel::Error&) {  // NOLINT(bugprone-empty-catch): to refuse is right
  }
  return 0;
}
