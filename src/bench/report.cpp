#include "bench/report.hpp"

#include <utility>

#include <boost/json.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "roundel/roundel.hpp"
#include "util/byte_count.hpp"

namespace roundel::bench {
namespace {

double gigabytes_per_second(const Row& row, const Timing& timing) {
  return static_cast<double>(row.bytes) / timing.seconds / 1e9;
}

}  // namespace

Report::Report(std::ostream& out, const Options& options, int ranks, std::vector<HostRanks> hosts)
    : out_(out), options_(options), ranks_(ranks), hosts_(std::move(hosts)) {
  if (options.json) return;
  out_ << fmt::format("# Roundel {}: {} on {}; ranks (n): {}, hosts: {}\n", version(),
                      to_string(options.dtype), to_string(options.device), ranks, hosts_.size());
  for (const auto& [name, ranks] : hosts_) {
    out_ << fmt::format("#   {}: rank{} {}\n", name, ranks.size() == 1 ? "" : "s",
                        fmt::join(ranks, ", "));
  }
  out_ << "# Medians of the slowest rank, in microseconds and GB/s. algbw = size / time.\n"
       << std::flush;
}

void Report::start_table(const Row& row) const {
  out_ << fmt::format("\n# {}: {}\n", to_string(row.collective), describe(row.collective));
  if (options_.compression_of(row.collective) != Compression::None) {
    out_ << fmt::format(
        "# Roundel compresses to {}, and its peer does not. Sizes are uncompressed.\n",
        to_string(options_.compression));
  }
  if (options_.tensors > 1) out_ << fmt::format("# Each size is {} tensors.\n", options_.tensors);
  out_ << fmt::format("{:10}", "");
  for (const Timing& timing : row.timings) {
    out_ << fmt::format("  {:-^26}", to_string(timing.implementation));
  }
  out_ << fmt::format("\n{:>10}", "size");
  for (std::size_t column = 0; column < row.timings.size(); ++column) {
    out_ << fmt::format("  {:>10} {:>7} {:>7}", "time", "algbw", "busbw");
  }
  out_ << "   runs  wrong\n";
}

void Report::add(const Row& row) {
  const bool is_first = rows_.empty() || rows_.back().collective != row.collective;
  rows_.push_back(row);
  if (options_.json) return;
  if (is_first) start_table(row);
  out_ << fmt::format("{:>10}", detail::format_byte_count(row.bytes));
  std::int64_t wrong = 0;
  for (const Timing& timing : row.timings) {
    const double speed = gigabytes_per_second(row, timing);
    out_ << fmt::format("  {:10.1f} {:7.3f} {:7.3f}", timing.seconds * 1e6, speed,
                        speed * bus_factor(row.collective, ranks_));
    wrong += timing.wrong;
  }
  out_ << fmt::format("  {:5}  {:5}\n", row.iterations, wrong) << std::flush;
}

void Report::finish() const {
  if (!options_.json) return;
  boost::json::array placement;
  for (const auto& [name, ranks] : hosts_) {
    placement.push_back(boost::json::object{
        {"name", name}, {"ranks", boost::json::array(ranks.begin(), ranks.end())}});
  }
  boost::json::array results;
  for (const Row& row : rows_) {
    boost::json::object result{{"collective", to_string(row.collective)},
                               {"compression", to_string(options_.compression_of(row.collective))},
                               {"bytes", row.bytes},
                               {"iterations", row.iterations}};
    for (const Timing& timing : row.timings) {
      const double speed = gigabytes_per_second(row, timing);
      result[to_string(timing.implementation)] = {
          {"microseconds", timing.seconds * 1e6},
          {"algbw_gbps", speed},
          {"busbw_gbps", speed * bus_factor(row.collective, ranks_)},
          {"calls", timing.calls},
          {"wrong", timing.wrong}};
    }
    results.push_back(std::move(result));
  }
  out_ << boost::json::object{{"version", version()},
                              {"dtype", to_string(options_.dtype)},
                              {"device", to_string(options_.device)},
                              {"tensors", options_.tensors},
                              {"ranks", ranks_},
                              {"hosts", hosts_.size()},
                              {"placement", std::move(placement)},
                              {"results", std::move(results)}}
       << '\n';
}

}  // namespace roundel::bench
