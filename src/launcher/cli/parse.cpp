#include "launcher/cli/parse.hpp"

#include <algorithm>
#include <numeric>

#include <boost/tokenizer.hpp>

#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {
namespace {

using detail::refuse;

constexpr std::size_t kLongestShown = 80;

}  // namespace

std::size_t edits_between(std::string_view left, std::string_view right) {
  const auto plain = [](unsigned char letter) {
    return letter == '_' ? '-' : std::tolower(letter);
  };
  std::vector<std::size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : left) {
    std::size_t diagonal = row[0]++;
    for (std::size_t column = 1; column < row.size(); ++column) {
      const std::size_t replaced = diagonal + (plain(letter) == plain(right[column - 1]) ? 0 : 1);
      diagonal =
          std::exchange(row[column], std::min({replaced, row[column] + 1, row[column - 1] + 1}));
    }
  }
  return row.back();
}

std::string suggestion(std::string_view word, const Words& known) {
  word = word.substr(0, kLongestShown);
  std::string_view best;
  std::size_t least = std::max<std::size_t>(word.size() / 3, word.size() < 4 ? 1 : 2) + 1;
  for (const std::string& candidate : known) {
    const bool shortened = word.size() > 4 && candidate.starts_with(word);
    const std::size_t edits = std::min(edits_between(word, candidate), shortened ? 2 : least);
    if (edits >= least) continue;
    least = edits;
    best = candidate;
  }
  return best.empty() ? "" : fmt::format("; did you mean '{}'?", best);
}

std::string in_quotes(std::string_view text) {
  std::string shown;
  for (const unsigned char byte : text.substr(0, kLongestShown)) {
    shown += byte >= ' ' && byte <= '~' ? std::string(1, byte) : fmt::format("\\x{:02x}", byte);
  }
  return fmt::format("'{}{}'", shown, text.size() > kLongestShown ? "..." : "");
}

Words split_words(std::string_view flag, const std::string& text) {
  try {
    const boost::escaped_list_separator<char> separator("\\", " \t\n", "'\"");
    const boost::tokenizer<boost::escaped_list_separator<char>> tokens(text, separator);
    Words words(tokens.begin(), tokens.end());
    std::erase(words, "");
    return words;
  } catch (const std::exception& error) {
    refuse("{} {} cannot be split into words: {}", flag, in_quotes(text), error.what());
  }
}

std::string without_byte_order_mark(const std::string& text) {
  constexpr std::string_view kMark = "\xef\xbb\xbf";
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

std::string read_text_file(std::string_view kind, const std::string& path, std::size_t limit) {
  std::string text;
  try {
    text = read_file(path, limit + 1);
  } catch (const Error& error) {
    refuse("the {}: {}", kind, error.what());
  }
  if (text.size() > limit) {
    refuse("{}: a {} may have at most {}", path, kind, detail::format_byte_count(limit));
  }
  if (const std::size_t zero = text.find('\0'); zero != std::string::npos) {
    refuse("{}:{}: this is not UTF-8 text; if it is UTF-16, save it as UTF-8", path,
           1 + std::count(text.begin(), text.begin() + zero, '\n'));
  }
  return without_byte_order_mark(text);
}

int parse_count(std::string_view subject, std::string_view text, int most) {
  const int count = parse_number<int>(text).value_or(0);
  if (count < 1 || count > most) {
    refuse("{} must be a whole number from 1 to {}, not {}", subject, most, in_quotes(text));
  }
  return count;
}

}  // namespace roundel::launcher
