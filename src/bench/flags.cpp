#include "bench/flags.hpp"

#include <getopt.h>

#include <algorithm>
#include <array>
#include <vector>

#include "util/fail.hpp"
#include "util/number.hpp"

namespace roundel::bench {
namespace {

using detail::refuse;

struct FlagDefinition {
  const char* name;
  /// Zero if it has no short form.
  char letter;
  /// The default. It is null for a flag that takes no value.
  const char* usual;
  const char* meaning;
};

constexpr auto kDefinitions = std::to_array<FlagDefinition>({
    {"collective", 'c', "allreduce",
     "all, or some of allreduce, broadcast, allgather, alltoall, reducescatter and barrier, with "
     "commas"},
    {"only", 0, "all",
     "the implementations, with commas: roundel, arena, mpi; on cuda roundel, nccl"},
    {"device", 0, "cpu", "cpu or cuda"},
    {"tensors", 0, "1", "cut each allreduce into so many"},
    {"min-bytes", 'b', "4", "smallest size"},
    {"max-bytes", 'e', "64M", "largest size"},
    {"factor", 'f', "4", "growth from one size to the next"},
    {"dtype", 'd', "float32", "float32, float64, int32 or int64"},
    {"compression", 0, "none", "none, fp16 or bf16, for Roundel's reductions"},
    {"seconds", 't', "2", "time budget for each size"},
    {"iterations", 'n', "", "timed runs, in place of a time budget"},
    {"warmup", 'w', "3", "untimed runs before each turn"},
    {"json", 0, nullptr, "give JSON instead of a table"},
    {"output", 'o', "", "the file that rank 0 reports to"},
    {"help", 'h', nullptr, "print this text"},
});

/// What getopt_long returns for the flag.
int code_of(const FlagDefinition& flag) {
  constexpr int kPastLetters = 256;
  return flag.letter != 0 ? flag.letter
                          : kPastLetters + static_cast<int>(&flag - kDefinitions.data());
}

template <class T>
T as_number(const std::string& name, const std::string& text, const char* kind) {
  const std::optional<T> number = detail::parse_number<T>(text);
  if (!number) refuse("--{} '{}' is not {}", name, text, kind);
  return *number;
}

}  // namespace

Flags::Flags(int argc, char** argv) {
  std::string letters = ":";  // With this, getopt_long prints nothing itself.
  std::vector<option> options;
  for (const FlagDefinition& flag : kDefinitions) {
    const bool has_value = flag.usual != nullptr;
    options.push_back(
        {flag.name, has_value ? required_argument : no_argument, nullptr, code_of(flag)});
    if (flag.letter != 0) letters += fmt::format("{}{}", flag.letter, has_value ? ":" : "");
  }
  options.push_back({});
  for (int code = 0;
       (code = getopt_long(argc, argv, letters.c_str(), options.data(), nullptr)) != -1;) {
    if (code == ':') refuse("'{}' needs a value", argv[optind - 1]);
    const auto* const flag = std::ranges::find(kDefinitions, code, code_of);
    if (flag == kDefinitions.end()) {
      const bool is_letter = optopt > 0 && std::ranges::count(kDefinitions, optopt, code_of) == 0;
      refuse("'{}' is not an option: see --help",
             is_letter ? fmt::format("-{:c}", optopt) : argv[optind - 1]);
    }
    if (has(flag->name)) refuse("--{} is given twice", flag->name);
    given_[flag->name] = flag->usual == nullptr ? "" : optarg;
  }
  if (optind < argc) refuse("'{}' is not an option: see --help", argv[optind]);
}

std::string Flags::text(const std::string& name) const {
  return has(name) ? given_.at(name)
                   : std::ranges::find(kDefinitions, name, &FlagDefinition::name)->usual;
}

int Flags::integer(const std::string& name) const {
  return as_number<int>(name, text(name), "a whole number");
}

double Flags::real(const std::string& name) const {
  return as_number<double>(name, text(name), "a number");
}

std::string usage() {
  std::string text =
      "usage: roundelrun -np N roundel-bench [OPTION ...]\n\n"
      "Times and checks collectives over a range of sizes, beside MPI's or NCCL's.\n\n";
  for (const FlagDefinition& flag : kDefinitions) {
    const bool has_default = flag.usual != nullptr && *flag.usual != 0;
    text +=
        fmt::format("  {:4}--{:13}{}{}\n", flag.letter == 0 ? "" : fmt::format("-{},", flag.letter),
                    flag.name, flag.meaning, has_default ? fmt::format(" ({})", flag.usual) : "");
  }
  return text;
}

}  // namespace roundel::bench
