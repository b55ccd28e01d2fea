#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "launcher/process/job_spec.hpp"

namespace roundel::launcher {

/// Tracks which hosts hold the newest commit of each of the program's states, which are numbered.
class CommitTracker {
 public:
  /// Returns whether the commit is newer than all earlier ones of this state.
  bool record(int state, std::int64_t commit, const std::vector<HostInfo>& hosts) {
    const bool is_progress = commit > newest_[state];
    newest_[state] = commit;
    for (const HostInfo& host : hosts) held_[host.name][state] = commit;
    return is_progress;
  }

  void forget(const std::string& host) { held_.erase(host); }

  [[nodiscard]] const std::map<int, std::int64_t>& newest() const { return newest_; }

  [[nodiscard]] Words holders() const {
    Words names;
    for (const auto& [name, commits] : held_) {
      if (commits == newest_) names.push_back(name);
    }
    return names;
  }

  [[nodiscard]] bool is_holder(const HostInfo& host) const {
    const auto found = held_.find(host.name);
    return found != held_.end() && found->second == newest_;
  }

 private:
  std::map<int, std::int64_t> newest_;
  std::map<std::string, std::map<int, std::int64_t>> held_;
};

}  // namespace roundel::launcher
