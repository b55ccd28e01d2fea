#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>

namespace stand_in {

/// Messages between the ranks of a communicator, as files, so that the ranks may be processes.
/// Those of one pair and one channel keep their order.
class Mailbox {
 public:
  Mailbox(std::filesystem::path folder, int rank) : folder_(std::move(folder)), rank_(rank) {}

  /// The file is there until the message has been taken.
  std::filesystem::path send(int peer, char channel, const std::string& message);
  std::optional<std::string> take(int peer, char channel);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

 private:
  using Counts = std::map<std::pair<int, char>, int>;

  [[nodiscard]] std::filesystem::path path_of(int from, int to, char channel, int serial) const;

  std::filesystem::path folder_;
  int rank_;
  Counts sent_;
  Counts taken_;
};

}  // namespace stand_in
