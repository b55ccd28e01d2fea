#include "fuzz/parsers.hpp"

#include <fstream>

#include "launcher/cli/config_file.hpp"
#include "launcher/cli/hosts.hpp"
#include "protocol/wire.hpp"
#include "roundel/sparse/checkpoint.hpp"
#include "sparse/checkpoint/manifest.hpp"

namespace roundel::test {
namespace {

namespace fs = std::filesystem;
using sparse::detail::Manifest;
using namespace std::string_view_literals;

void promise(bool is_kept, const char* what) {
  if (!is_kept) throw std::logic_error(what);
}

/// A copy of the checkpoint of version 1, whose folder takes other files too.
struct Scratch {
  Scratch() { fs::copy(ROUNDEL_CHECKPOINT, folder, fs::copy_options::recursive); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  fs::path folder = fs::temp_directory_path() / ("roundel-" + sparse::detail::unique_token());
};

fs::path stored(const char* name, std::string_view content) {
  static const Scratch scratch;
  std::ofstream(scratch.folder / name, std::ios::binary) << content;
  return scratch.folder / name;
}

/// What has been read once must come back unchanged.
template <auto kTake>
void read_records(std::string_view input) {
  while (!input.empty()) {
    std::string first;
    std::string second;
    detail::append(first, kTake(input));
    std::string_view rest = first;
    detail::append(second, kTake(rest));
    promise(rest.empty() && first == second, "a record changed on its way");
  }
}

void check_hosts(const std::vector<launcher::HostInfo>& hosts) {
  for (const auto& [name, staging_buffers] : hosts) {
    promise(staging_buffers > 0 && staging_buffers <= launcher::kMaxRanks,
            "the slots are out of range");
    promise(!name.empty() && name.front() != '-' &&
                name.find_first_of(" \t\n$'\"`;|&@:/\\\0"sv) == name.npos,
            "a host's name is more than a name");
  }
}

void read_hostfile(std::string_view input) {
  check_hosts(launcher::read_hostfile(stored("hostfile", input)));
}

void read_discovered(std::string_view input) {
  check_hosts(launcher::parse_discovered(std::string(input), 2));
}

void read_config(std::string_view input) { launcher::read_config_file(stored("config", input)); }

/// The input gets a true checksum, or nothing after that check would be reached.
void read_manifest(std::string_view input) {
  sparse::detail::Checksum sum;
  sum.add(std::as_bytes(std::span(input)));
  const std::string text = R"({"checksum":")" + sum.text() + "\",\n" + std::string(input);
  const fs::path path = stored(Manifest::kFile, text);
  const Manifest manifest = Manifest::parse(text, path);
  promise(Manifest::parse(manifest.text(), path).text() == manifest.text(), "a manifest changed");
  for (const auto& table : manifest.tables) {
    sparse::export_table(path.parent_path(), table.name, path.parent_path() / "exported");
  }
}

void read_arrays(std::string_view input) {
  const sparse::detail::ArrayReader reader(stored("arrays", input));
  for (const auto& array : reader.arrays()) {
    promise(array.bytes() <= input.size(), "an array is larger than its file");
    std::vector<std::byte> bytes(array.bytes());
    reader.read(array.name, 0, std::span(bytes));
  }
}

}  // namespace

const std::map<std::string, Parser>& parsers() {
  static const std::map<std::string, Parser> all{{"reports", read_records<detail::take_report>},
                                                 {"decisions", read_records<detail::take_decision>},
                                                 {"hostfile", read_hostfile},
                                                 {"discovery", read_discovered},
                                                 {"config", read_config},
                                                 {"manifest", read_manifest},
                                                 {"safetensors", read_arrays}};
  return all;
}

}  // namespace roundel::test
