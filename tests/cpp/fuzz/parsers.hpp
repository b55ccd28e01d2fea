// The parsers of text and bytes that come from outside the process.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace roundel::test {

/// Throws an Error for input that it refuses, and anything else for a promise that was broken.
using Parser = void (*)(std::string_view input);

const std::map<std::string, Parser>& parsers();

}  // namespace roundel::test
