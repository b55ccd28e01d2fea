#include "bench/options.hpp"

#include <climits>
#include <string>

#include <boost/program_options.hpp>

#include "core/byte_count.hpp"
#include "core/fail.hpp"

namespace roundel::bench {
namespace {

namespace po = boost::program_options;
using detail::refuse;

DType parse_dtype(const std::string& name) {
  for (const DType dtype : {DType::Float32, DType::Float64, DType::Int32, DType::Int64}) {
    if (name == to_string(dtype)) return dtype;
  }
  refuse("--dtype '{}' is not valid: expected float32, float64, int32 or int64", name);
}

std::size_t parse_size(const po::variables_map& given, const std::string& flag, DType dtype) {
  const auto& text = given[flag].as<std::string>();
  const auto bytes = detail::parse_byte_count(text);
  if (!bytes || *bytes == 0) refuse("--{} '{}' is not a size such as 4, 64K or 1GiB", flag, text);
  if (*bytes / size_of(dtype) >= INT_MAX) {
    refuse("--{} '{}' has more elements than MPI_Allreduce can count", flag, text);
  }
  return detail::round_up(*bytes, size_of(dtype));
}

}  // namespace

std::optional<Options> parse_options(int argc, char** argv, std::ostream& out) {
  Options options;
  int factor = 0;
  po::options_description known(
      "usage: roundelrun -np N roundel-bench [OPTION ...]\n\n"
      "Times an in-place Sum allreduce over a range of sizes, beside MPI_Allreduce.\n\noptions");
  auto add = known.add_options();
  add("min-bytes,b", po::value<std::string>()->default_value("4"), "smallest size");
  add("max-bytes,e", po::value<std::string>()->default_value("64M"), "largest size");
  add("factor,f", po::value(&factor)->default_value(4), "growth from one size to the next");
  add("dtype,d", po::value<std::string>()->default_value("float32"),
      "float32, float64, int32 or int64");
  add("iterations,n", po::value(&options.iterations), "timed runs (default: by size)");
  add("warmup,w", po::value(&options.warmup)->default_value(options.warmup), "untimed runs");
  add("json", po::bool_switch(&options.json), "print JSON instead of a table");
  add("help,h", "print this text");

  po::variables_map given;
  try {
    po::store(po::command_line_parser(argc, argv).options(known).positional({}).run(), given);
    po::notify(given);
  } catch (const po::error& error) {
    refuse("{}", error.what());
  }
  if (given.contains("help")) {
    out << known;
    return std::nullopt;
  }
  if (factor < 2 || factor > 1024) refuse("--factor {} is not between 2 and 1024", factor);
  if (options.warmup < 0) refuse("--warmup {} is negative", options.warmup);
  if (given.contains("iterations") && options.iterations < 1) {
    refuse("--iterations {} is less than 1", options.iterations);
  }

  options.dtype = parse_dtype(given["dtype"].as<std::string>());
  const std::size_t smallest = parse_size(given, "min-bytes", options.dtype);
  const std::size_t largest = parse_size(given, "max-bytes", options.dtype);
  if (smallest > largest) refuse("--min-bytes {} exceeds --max-bytes {}", smallest, largest);
  for (std::size_t bytes = smallest; bytes <= largest; bytes *= factor) {
    options.sizes.push_back(bytes);
  }
  return options;
}

}  // namespace roundel::bench
