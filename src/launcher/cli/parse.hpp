#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "launcher/process/spawn.hpp"
#include "util/number.hpp"

// Helpers for parsing what users type, and for the errors about it.
namespace roundel::launcher {

using detail::parse_number;

/// The edit distance. Differences of case, and "-" for "_", do not count.
std::size_t edits_between(std::string_view left, std::string_view right);

/// Returns "; did you mean 'x'?" for the closest of `known`, or nothing if none is close.
std::string suggestion(std::string_view word, const Words& known);

/// Quotes the text, shortens it, and escapes unprintable characters.
std::string in_quotes(std::string_view text);

/// Splits as a shell would, and expands nothing. Throws an Error that starts with `flag`.
Words split_words(std::string_view flag, const std::string& text);

std::string without_byte_order_mark(const std::string& text);

/// Returns the text without a byte order mark. `kind` names the file in errors.
std::string read_text_file(std::string_view kind, const std::string& path, std::size_t limit);

/// Throws an Error that starts with `subject` unless it is a whole number from 1 to `most`.
int parse_count(std::string_view subject, std::string_view text, int most);

}  // namespace roundel::launcher
