#include "bench/report.hpp"

#include <boost/json.hpp>
#include <fmt/format.h>

#include "core/byte_count.hpp"
#include "roundel/roundel.hpp"

namespace roundel::bench {
namespace {

double gigabytes_per_second(const Row& row, const Timing& timing) {
  return static_cast<double>(row.bytes) / timing.seconds / 1e9;
}

}  // namespace

Report::Report(std::ostream& out, const Options& options, int ranks, int hosts)
    : out_(out), options_(options), ranks_(ranks), hosts_(hosts) {
  if (options.json) return;
  out_ << fmt::format("# Roundel {}: in-place Sum allreduce of {}; ranks: {}, hosts: {}\n",
                      version(), to_string(options.dtype), ranks, hosts)
       << "# Medians of the slowest rank, in microseconds and GB/s. busbw = algbw * 2(n-1)/n.\n"
       << fmt::format("{:10}", "");
  for (const std::string_view name : kContenders) out_ << fmt::format("  {:-^26}", name);
  out_ << fmt::format("\n{:>10}", "size");
  for (std::size_t column = 0; column < kContenders.size(); ++column) {
    out_ << fmt::format("  {:>10} {:>7} {:>7}", "time", "algbw", "busbw");
  }
  out_ << "  wrong\n";
}

void Report::add(const Row& row) {
  rows_.push_back(row);
  if (options_.json) return;
  out_ << fmt::format("{:>10}", detail::format_byte_count(row.bytes));
  std::int64_t wrong = 0;
  for (const Timing& timing : row.timings) {
    const double speed = gigabytes_per_second(row, timing);
    out_ << fmt::format("  {:10.1f} {:7.2f} {:7.2f}", timing.seconds * 1e6, speed,
                        speed * bus_factor());
    wrong += timing.wrong;
  }
  out_ << fmt::format("  {:5}\n", wrong) << std::flush;
}

void Report::finish() const {
  if (!options_.json) return;
  boost::json::array results;
  for (const Row& row : rows_) {
    boost::json::object result{{"bytes", row.bytes}, {"iterations", row.iterations}};
    for (std::size_t index = 0; index < kContenders.size(); ++index) {
      const Timing& timing = row.timings[index];
      const double speed = gigabytes_per_second(row, timing);
      result[kContenders[index]] = {{"microseconds", timing.seconds * 1e6},
                                    {"algbw_gbps", speed},
                                    {"busbw_gbps", speed * bus_factor()},
                                    {"wrong", timing.wrong}};
    }
    results.push_back(std::move(result));
  }
  out_ << boost::json::object{{"version", version()},
                              {"collective", "allreduce"},
                              {"dtype", to_string(options_.dtype)},
                              {"ranks", ranks_},
                              {"hosts", hosts_},
                              {"results", std::move(results)}}
       << '\n';
}

}  // namespace roundel::bench
