#include "stamps.hpp"

#include <mutex>
#include <unordered_map>

namespace roundel::tensorflow {

std::vector<std::int64_t> exchange_stamps(std::span<const std::int64_t> read,
                                          std::span<const std::int64_t> write) {
  static std::mutex mutex;
  static std::int64_t now = 0;
  static auto& stamps = *new std::unordered_map<std::int64_t, std::int64_t>;

  const std::lock_guard lock(mutex);
  std::vector<std::int64_t> times;
  times.reserve(read.size());
  for (const std::int64_t key : read) {
    const auto entry = stamps.find(key);
    times.push_back(entry == stamps.end() ? 0 : entry->second);
  }
  ++now;
  for (const std::int64_t key : write) stamps[key] = now;
  return times;
}

}  // namespace roundel::tensorflow
