#include "stand_in/mailbox.hpp"

#include <fstream>

#include <fmt/format.h>

namespace stand_in {

std::filesystem::path Mailbox::path_of(int from, int to, char channel, int serial) const {
  return folder_ / fmt::format("{}.{}.{}.{}", from, to, channel, serial);
}

// After an abort the folder is gone, and the message is lost.
std::filesystem::path Mailbox::send(int peer, char channel, const std::string& message) {
  const std::filesystem::path draft = folder_ / std::to_string(rank_);
  std::filesystem::path path = path_of(rank_, peer, channel, sent_[{peer, channel}]++);
  std::ofstream(draft) << message;
  std::error_code lost;
  std::filesystem::rename(draft, path, lost);
  return path;
}

std::optional<std::string> Mailbox::take(int peer, char channel) {
  int& serial = taken_[{peer, channel}];
  const std::filesystem::path path = path_of(peer, rank_, channel, serial);
  std::error_code missing;
  const std::uintmax_t size = std::filesystem::file_size(path, missing);
  if (missing) return std::nullopt;
  std::string message(size, 0);
  if (!std::ifstream(path).read(message.data(), std::ssize(message))) return std::nullopt;
  std::filesystem::remove(path, missing);
  ++serial;
  return message;
}

}  // namespace stand_in
