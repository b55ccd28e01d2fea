#include "sparse/checkpoint/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>

#include "sparse/table/hash.hpp"
#include "sparse/table/tensors.hpp"

namespace roundel::sparse::detail {

struct Checksum::State {
  XXH3_state_t hash;
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

void Checksum::add(std::span<const std::byte> bytes) {
  if (!bytes.empty()) XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
}

std::string Checksum::text() const {
  return fmt::format("{:016x}", XXH3_64bits_digest(&state_->hash));
}

File::File(Path path, Mode mode)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(),
                       O_CLOEXEC | (mode == Mode::Read ? O_RDONLY : O_WRONLY | O_CREAT | O_EXCL),
                       0666)) {
  if (descriptor_ < 0) fail_to(mode == Mode::Read ? "open" : "create");
}

File::~File() { close(descriptor_); }

void File::fail_to(std::string_view verb) const {
  const std::string cause = std::generic_category().message(errno);
  fail(ErrorCode::System, "cannot {} {}: {}", verb, path_.string(), cause);
}

std::uint64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail_to("read");
  return status.st_size;
}

void File::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count == 0) refuse("{} is damaged: it ends too soon", path_.string());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read");
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::string File::checksum() const {
  Checksum sum;
  std::vector<std::byte> piece;
  for (std::uint64_t offset = 0, end = size(); offset < end; offset += piece.size()) {
    piece.resize(std::min<std::uint64_t>(kPieceBytes, end - offset));
    read(offset, piece);
    sum.add(piece);
  }
  return sum.text();
}

void File::append(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write");
    bytes = bytes.subspan(count);
  }
}

void File::sync() const {
  // Some file systems cannot sync a folder.
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_to("write");
}

std::string unique_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

void replace(const Path& with, const Path& target) {
  std::filesystem::rename(with, target);
  File(std::filesystem::absolute(target).parent_path(), File::Mode::Read).sync();
}

}  // namespace roundel::sparse::detail
