#include "nccl/runtime/registered_memory.hpp"

#include "nccl/runtime/library.hpp"
#include "util/fail.hpp"

namespace roundel::nccl {
namespace {

struct MappingCalls {
  decltype(cuDeviceGetAttribute)* get_attribute = DriverFunction("cuDeviceGetAttribute");
  decltype(cuMemGetAddressRange)* get_range = DriverFunction("cuMemGetAddressRange");
  decltype(cuMemRetainAllocationHandle)* retain = DriverFunction("cuMemRetainAllocationHandle");
  decltype(cuMemRelease)* release = DriverFunction("cuMemRelease");
  decltype(cuMemAddressReserve)* reserve = DriverFunction("cuMemAddressReserve");
  decltype(cuMemAddressFree)* unreserve = DriverFunction("cuMemAddressFree");
  decltype(cuMemMap)* map = DriverFunction("cuMemMap");
  decltype(cuMemUnmap)* unmap = DriverFunction("cuMemUnmap");
  decltype(cuMemSetAccess)* set_access = DriverFunction("cuMemSetAccess");
};

const MappingCalls& driver() {
  static const MappingCalls instance;
  return instance;
}

void check_mapping(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  detail::fail(ErrorCode::System, "CUDA cannot map NCCL's memory again: driver error {}",
               static_cast<int>(result));
}

/// For an in-place allreduce, NCCL uses registered memory only if a switch does the reduction.
void require_multicast(int gpu) {
  int has_multicast = 0;
  driver().get_attribute(&has_multicast, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, gpu);
  if (has_multicast == 0) detail::fail(ErrorCode::System, "GPU {} has no NVLink SHARP", gpu);
}

}  // namespace

RegisteredMemory::RegisteredMemory(int gpu, std::size_t bytes) {
  require_multicast(gpu);
  const Library& nccl = Library::get();
  nccl.check(nccl.registration().allocate(&data_, bytes), "ncclMemAlloc");
  try {
    map_again(gpu);
  } catch (...) {
    free();
    throw;
  }
}

void* RegisteredMemory::program_address() const {
  return reinterpret_cast<void*>(second_address_);  // NOLINT(performance-no-int-to-ptr)
}

// This fails where ncclMemAlloc has used cudaMalloc, as under NCCL_CUMEM_ENABLE=0.
void RegisteredMemory::map_again(int gpu) {
  CUdeviceptr start = 0;
  check_mapping(driver().get_range(&start, &bytes_, reinterpret_cast<CUdeviceptr>(data_)));
  check_mapping(driver().reserve(&second_address_, bytes_, 0, 0, 0));
  CUmemGenericAllocationHandle handle{};
  check_mapping(driver().retain(&handle, data_));
  const CUresult mapped = driver().map(second_address_, bytes_, 0, handle, 0);
  driver().release(handle);  // The mapping keeps the memory.
  check_mapping(mapped);
  is_mapped_again_ = true;
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, gpu},
                               CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check_mapping(driver().set_access(second_address_, bytes_, &access, 1));
}

void RegisteredMemory::free() {
  if (is_mapped_again_) driver().unmap(second_address_, bytes_);
  if (second_address_ != 0) driver().unreserve(second_address_, bytes_);
  Library::get().registration().free(data_);
}

void* RegisteredAllocations::allocate(std::size_t bytes) {
  const auto memory = std::make_shared<RegisteredMemory>(gpu_, bytes);
  const std::lock_guard lock(mutex_);
  allocations_.emplace(memory->program_address(), memory);
  return memory->program_address();
}

void RegisteredAllocations::release(const void* data) {
  // If the wait fails, the memory may be in use. It then stays until the GPU is closed.
  if (cudaDeviceSynchronize() != cudaSuccess) return;
  const std::shared_ptr<RegisteredMemory> memory = at(data);
  memory->is_released = true;
  const std::lock_guard lock(mutex_);
  allocations_.erase(data);
}

std::shared_ptr<RegisteredMemory> RegisteredAllocations::at(const void* data) {
  const std::lock_guard lock(mutex_);
  return allocations_.at(data);
}

}  // namespace roundel::nccl
