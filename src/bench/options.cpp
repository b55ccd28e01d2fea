#include "bench/options.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>

#include <fmt/ranges.h>

#include "bench/flags.hpp"
#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::bench {
namespace {

using detail::refuse;

constexpr std::array kCollectives{Collective::Allreduce,     Collective::Broadcast,
                                  Collective::Allgather,     Collective::Alltoall,
                                  Collective::Reducescatter, Collective::Barrier};
constexpr std::array kImplementations{Implementation::Roundel, Implementation::Arena,
                                      Implementation::Mpi};
constexpr std::array kGpuImplementations{Implementation::Roundel, Implementation::Nccl};
constexpr std::array kDevices{DeviceType::Cpu, DeviceType::Cuda};
constexpr std::array kDTypes{DType::Float32, DType::Float64, DType::Int32, DType::Int64};
constexpr std::array kCompressions{Compression::None, Compression::Float16, Compression::BFloat16};

template <class T, std::size_t Count>
T parse_choice(std::string_view flag, std::string_view name, const std::array<T, Count>& choices) {
  std::vector<std::string_view> names;
  for (const T choice : choices) {
    if (name == names.emplace_back(to_string(choice))) return choice;
  }
  refuse("--{} '{}' is not valid: expected one of {}", flag, name, fmt::join(names, ", "));
}

template <class T, std::size_t Count>
std::vector<T> parse_list(std::string_view flag, std::string_view text,
                          const std::array<T, Count>& choices) {
  if (text == "all") return {choices.begin(), choices.end()};
  std::vector<T> chosen;
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::string_view name = text.substr(begin, text.find(',', begin) - begin);
    const T choice = parse_choice(flag, name, choices);
    if (std::find(chosen.begin(), chosen.end(), choice) != chosen.end()) {
      refuse("--{} names '{}' twice", flag, name);
    }
    chosen.push_back(choice);
    begin += name.size() + 1;
  }
  return chosen;
}

std::size_t parse_size(const Flags& given, const std::string& flag, DType dtype) {
  const std::string text = given.text(flag);
  const auto bytes = detail::parse_byte_count(text);
  if (!bytes || *bytes == 0) refuse("--{} '{}' is not a size such as 4, 64K or 1GiB", flag, text);
  if (*bytes / size_of(dtype) >= INT_MAX) {
    refuse("--{} '{}' has more elements than MPI can count", flag, text);
  }
  return detail::round_up(*bytes, size_of(dtype));
}

std::vector<std::size_t> parse_sizes(const Flags& given, DType dtype) {
  const int factor = given.integer("factor");
  if (factor < 2 || factor > 1024) refuse("--factor {} is not between 2 and 1024", factor);
  const std::size_t smallest = parse_size(given, "min-bytes", dtype);
  const std::size_t largest = parse_size(given, "max-bytes", dtype);
  if (smallest > largest) refuse("--min-bytes {} exceeds --max-bytes {}", smallest, largest);
  std::vector<std::size_t> sizes;
  for (std::size_t bytes = smallest; bytes <= largest; bytes *= factor) sizes.push_back(bytes);
  return sizes;
}

void require_valid_runs(const Flags& given, const Options& options) {
  if (options.warmup < 0) refuse("--warmup {} is negative", options.warmup);
  if (!std::isfinite(options.seconds) || options.seconds <= 0) {
    refuse("--seconds {} is not a positive number", options.seconds);
  }
  if (!given.has("iterations")) return;
  if (options.iterations < 1) refuse("--iterations {} is less than 1", options.iterations);
  if (given.has("seconds")) refuse("--iterations and --seconds exclude each other");
}

/// Refuses options that have no effect, since they would mislabel the results.
void require_effect(const Options& options) {
  if (options.compression != Compression::None) {
    if (options.dtype != DType::Float32 && options.dtype != DType::Float64) {
      refuse("--compression needs float32 or float64, not {}", to_string(options.dtype));
    }
    if (std::none_of(options.collectives.begin(), options.collectives.end(), reduces)) {
      refuse("--compression needs allreduce or reducescatter among the collectives");
    }
    if (options.implementations.size() == 1 &&
        options.implementations.front() >= Implementation::Mpi) {
      refuse("--compression does not apply to --only {}",
             to_string(options.implementations.front()));
    }
  }
  if (options.tensors < 1) refuse("--tensors {} is less than 1", options.tensors);
  if (options.tensors > 1 && options.collectives != std::vector{Collective::Allreduce}) {
    refuse("--tensors applies only to allreduce");
  }
  if (options.sizes.front() < options.tensors * size_of(options.dtype)) {
    refuse("--min-bytes {} is too little for {} tensors", options.sizes.front(), options.tensors);
  }
  for (const Collective collective : options.collectives) {
    if (collective == Collective::Barrier && options.device != DeviceType::Cpu) {
      refuse("a barrier has no tensor, so --device does not apply to it");
    }
    if (!options.implementations_of(collective).empty()) continue;
    refuse("--only arena leaves nothing to time: {}{} has no path for the arena",
           reduces(collective) ? "a compressed " : "", to_string(collective));
  }
}

}  // namespace

std::string_view to_string(Implementation implementation) {
  switch (implementation) {
    case Implementation::Roundel: return "roundel";
    case Implementation::Arena: return "arena";
    case Implementation::Mpi: return "mpi";
    case Implementation::Nccl: return "nccl";
  }
  return "unknown";
}

Compression Options::compression_of(Collective collective) const {
  return reduces(collective) ? compression : Compression::None;
}

std::vector<Implementation> Options::implementations_of(Collective collective) const {
  const bool has_arena_path = (reduces(collective) || collective == Collective::Alltoall) &&
                              compression_of(collective) == Compression::None;
  std::vector<Implementation> chosen = implementations;
  if (!has_arena_path) std::erase(chosen, Implementation::Arena);
  return chosen;
}

std::optional<Options> parse_options(int argc, char** argv, std::ostream& out) {
  const Flags given(argc, argv);
  if (given.has("help")) {
    out << usage();
    return std::nullopt;
  }

  const auto text = [&](const char* flag) { return given.text(flag); };
  Options options;
  options.tensors = given.integer("tensors");
  options.seconds = given.real("seconds");
  if (given.has("iterations")) options.iterations = given.integer("iterations");
  options.warmup = given.integer("warmup");
  options.json = given.has("json");
  options.collectives = parse_list("collective", text("collective"), kCollectives);
  options.device = parse_choice("device", text("device"), kDevices);
  const bool on_gpu = options.device == DeviceType::Cuda;
  if (on_gpu && text("collective") == "all") std::erase(options.collectives, Collective::Barrier);
  options.implementations = on_gpu ? parse_list("only", text("only"), kGpuImplementations)
                                   : parse_list("only", text("only"), kImplementations);
  options.dtype = parse_choice("dtype", text("dtype"), kDTypes);
  options.compression = parse_choice("compression", text("compression"), kCompressions);
  options.sizes = parse_sizes(given, options.dtype);
  if (given.has("output")) options.output = text("output");
  require_valid_runs(given, options);
  require_effect(options);
  return options;
}

}  // namespace roundel::bench
