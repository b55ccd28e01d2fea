// ncclMemAlloc, and the driver's calls that map its memory again. A handle is a file descriptor.

#include "stand_in/mappings.hpp"

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "stand_in/call.hpp"
#include "stand_in/machine.hpp"
#include "util/byte_count.hpp"

namespace stand_in {
namespace {

constexpr std::size_t kGranularity = 1 << 16;

struct Physical {
  int file;
  std::size_t bytes;
};

/// By the address that ncclMemAlloc has returned. The machine's lock guards it.
std::map<const void*, Physical>& physical() {
  static auto& instance = *new std::map<const void*, Physical>;
  return instance;
}

CUresult get_attribute(int* value, CUdevice_attribute which, CUdevice /*gpu*/) {
  *value = static_cast<int>(which == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED &&
                            !controls().lacks_multicast);
  return CUDA_SUCCESS;
}

CUresult get_range(const void** start, std::size_t* bytes, const void* data) {
  const std::lock_guard lock(Machine::get().mutex);
  *start = data;
  *bytes = physical().at(data).bytes;
  return CUDA_SUCCESS;
}

CUresult retain(CUmemGenericAllocationHandle* handle, const void* data) {
  if (controls().lacks_mappings) return CUDA_ERROR_INVALID_VALUE;
  const std::lock_guard lock(Machine::get().mutex);
  *handle = dup(physical().at(data).file);
  return CUDA_SUCCESS;
}

CUresult result_of(bool succeeded) { return succeeded ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult release(CUmemGenericAllocationHandle handle) {
  return result_of(close(static_cast<int>(handle)) == 0);
}

CUresult reserve(void** data, std::size_t bytes, std::size_t /*alignment*/, CUdeviceptr /*hint*/,
                 unsigned long long /*flags*/) {
  *data = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return result_of(bytes % kGranularity == 0);
}

CUresult unreserve(void* data, std::size_t bytes) { return result_of(munmap(data, bytes) == 0); }

CUresult map(void* data, std::size_t bytes, std::size_t /*offset*/,
             CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const int file = static_cast<int>(handle);
  return result_of(mmap(data, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, file, 0) == data);
}

CUresult set_access(void* data, std::size_t bytes, const CUmemAccessDesc* access,
                    std::size_t /*count*/) {
  const std::lock_guard lock(Machine::get().mutex);
  Machine::get().add_mapping(data, access->location.id, bytes);
  return result_of(mprotect(data, bytes, PROT_READ | PROT_WRITE) == 0);
}

// Like CUDA's, it does not wait for the GPU.
CUresult unmap(void* data, std::size_t bytes) {
  const std::lock_guard lock(Machine::get().mutex);
  Machine::get().remove_mapping(data);
  return result_of(mprotect(data, bytes, PROT_NONE) == 0);
}

}  // namespace

void* mapping_function(std::string_view name) {
  const auto is = [](auto* function) { return reinterpret_cast<void*>(function); };
  const std::map<std::string_view, void*> functions{{"cuDeviceGetAttribute", is(get_attribute)},
                                                    {"cuMemGetAddressRange", is(get_range)},
                                                    {"cuMemRetainAllocationHandle", is(retain)},
                                                    {"cuMemRelease", is(release)},
                                                    {"cuMemAddressReserve", is(reserve)},
                                                    {"cuMemAddressFree", is(unreserve)},
                                                    {"cuMemMap", is(map)},
                                                    {"cuMemSetAccess", is(set_access)},
                                                    {"cuMemUnmap", is(unmap)}};
  return functions.contains(name) ? functions.at(name) : nullptr;
}

}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-identifier-naming,*-inconsistent-declaration-*): NCCL names these.
ncclResult_t ncclMemAlloc(void** data, std::size_t wanted) {
  if (wanted > controls().largest_allocation) return ncclUnhandledCudaError;
  const std::size_t bytes = roundel::detail::round_up(wanted, kGranularity);
  const int file = memfd_create("stand-in", MFD_CLOEXEC);
  if (ftruncate(file, static_cast<off_t>(bytes)) != 0) return ncclSystemError;
  *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  std::memset(*data, 0x7b, bytes);
  const std::lock_guard lock(Machine::get().mutex);
  physical()[*data] = {file, bytes};
  Machine::get().add_mapping(*data, current_gpu(), bytes);
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* data) {
  const std::lock_guard lock(Machine::get().mutex);
  const auto [file, bytes] = physical().extract(data).mapped();
  Machine::get().remove_mapping(data);
  munmap(data, bytes);
  close(file);
  return ncclSuccess;
}
// NOLINTEND(readability-identifier-naming,*-inconsistent-declaration-*)
