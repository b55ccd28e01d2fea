#include "util/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>

#include "util/byte_count.hpp"
#include "util/fail.hpp"

namespace roundel::detail {
namespace {

// Older headers lack MADV_POPULATE_WRITE, from Linux 5.14, and MADV_COLLAPSE, from 6.1.
constexpr int kPopulate = 23;
constexpr int kCollapse = 25;

[[noreturn]] void fail_with(int number, std::string_view action) {
  const bool shortage = number == ENOMEM || number == ENOSPC;
  fail(shortage ? ErrorCode::OutOfMemory : ErrorCode::System, "cannot {}: {}", action,
       std::generic_category().message(number));
}

}  // namespace

std::shared_ptr<SharedMemory> SharedMemory::create(const char* label, std::size_t size) {
  // Growing a file past this limit would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) {
    fail(ErrorCode::OutOfMemory, "{} of shared memory exceed the file size limit (ulimit -f)",
         format_byte_count(size));
  }
  std::shared_ptr<SharedMemory> memory(new SharedMemory(memfd_create(label, MFD_CLOEXEC)));
  if (memory->descriptor_ < 0 || fchmod(memory->descriptor_, S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(memory->descriptor_, static_cast<off_t>(size)) != 0) {
    fail_with(errno, "create shared memory");
  }
  memory->map(size, MAP_SHARED);
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::open(const Address& address) {
  const std::string path = fmt::format("/proc/{}/fd/{}", address.pid, address.descriptor);
  const std::string action = "open another rank's shared memory at " + path;
  // In another PID namespace this PID is a different process, so check the file before opening it.
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) fail_with(errno, action);
  if (status.st_dev != address.device || status.st_ino != address.inode) fail_with(ESRCH, action);

  std::shared_ptr<SharedMemory> memory(new SharedMemory(::open(path.c_str(), O_RDWR | O_CLOEXEC)));
  if (memory->descriptor_ < 0) fail_with(errno, action);
  memory->map(address.size, MAP_SHARED);
  close(std::exchange(memory->descriptor_, -1));
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::create_private(std::size_t size) {
  std::shared_ptr<SharedMemory> memory(new SharedMemory(-1));
  memory->map(size, MAP_PRIVATE | MAP_ANONYMOUS);
  // With small pages, memory use would keep growing for minutes, as each new tensor size touches
  // new pages.
  madvise(memory->data_, size, MADV_HUGEPAGE);
  madvise(memory->data_, size, kPopulate);
  return memory;
}

SharedMemory::~SharedMemory() {
  if (reservation_ != nullptr) munmap(reservation_, size_ + kHugePage);
  if (descriptor_ >= 0) close(descriptor_);
}

void SharedMemory::map(std::size_t size, int flags) {
  // Huge pages need an aligned address, so the mapping is placed inside a larger reservation.
  void* data = mmap(nullptr, size + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data != MAP_FAILED) {
    reservation_ = data;
    size_ = size;
    std::size_t room = size + kHugePage;
    std::align(kHugePage, size, data, room);
    data = mmap(data, size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, descriptor_, 0);
  }
  if (data == MAP_FAILED) {
    const int number = errno;
    fail_with(number, "map " + format_byte_count(size));
  }
  data_ = static_cast<std::byte*>(data);
  // A core dump would write out the whole of an arena's address space.
  madvise(data_, size_, MADV_DONTDUMP);
}

SharedMemory::Address SharedMemory::address() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) return {};
  return {static_cast<std::uint64_t>(getpid()), static_cast<std::uint64_t>(descriptor_),
          status.st_dev, status.st_ino, size_};
}

void SharedMemory::commit(std::size_t offset, std::size_t bytes) const {
  bool try_huge = offset % kHugePage == 0;
  // Work in small steps: a signal undoes a whole call, so under a profiler's timer a long call
  // might never finish.
  for (std::size_t done = 0; done < bytes; done += kHugePage) {
    const std::size_t stride = std::min(kHugePage, bytes - done);
    // One allocated page is enough for MADV_COLLAPSE, which then has nothing else to copy.
    try_huge = try_huge && stride == kHugePage && allocate(offset + done, 1) &&
               madvise(data_ + offset + done, kHugePage, kCollapse) == 0;
    if (!allocate(offset + done, stride)) {
      const int number = errno;
      release(offset, done + stride);
      fail_with(number, fmt::format("allocate {} of shared memory", format_byte_count(bytes)));
    }
  }
}

bool SharedMemory::allocate(std::size_t offset, std::size_t bytes) const {
  while (fallocate(descriptor_, 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

void SharedMemory::release(std::size_t offset, std::size_t bytes) const {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

}  // namespace roundel::detail
