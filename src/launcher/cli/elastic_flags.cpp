#include "launcher/cli/elastic_flags.hpp"

#include "launcher/cli/hosts.hpp"
#include "launcher/cli/parse.hpp"
#include "util/fail.hpp"

namespace roundel::launcher {

using detail::refuse;

void ElasticOptions::conclude(int ranks) {
  first_ranks = ranks;
  // A user who only asks to resume does not expect the job's size to change.
  if (most_ranks == 0) most_ranks = fewest_ranks == 0 && discovery.empty() ? ranks : kMaxRanks;
  if (fewest_ranks == 0) fewest_ranks = ranks;
  if (fewest_ranks > ranks) refuse("--min-np {} is more than -np {}", fewest_ranks, ranks);
  if (most_ranks < ranks) refuse("--max-np {} is less than -np {}", most_ranks, ranks);
  if (min_cooldown > max_cooldown)
    refuse("--blacklist-cooldown-range needs its shorter time first");
}

Words discovery_command(const std::string& text) {
  std::error_code ignored;
  if (std::filesystem::exists(text, ignored)) {
    const std::string path = std::filesystem::absolute(text);
    if (is_runnable(path)) return {path};
    refuse("--host-discovery-script {} is not an executable file", in_quotes(text));
  }
  Words words = split_words("--host-discovery-script", text);
  if (words.empty() || !is_runnable(words.front()))
    refuse("--host-discovery-script {} is neither a file nor a command", in_quotes(text));
  return words;
}

}  // namespace roundel::launcher
