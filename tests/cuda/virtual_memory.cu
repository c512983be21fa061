// The program's own use of the virtual memory calls.

#include "support/virtual_memory.h"

constexpr int N = 64;

CASE(growing_buffer) {
  start_driver();
  size_t step = granule();
  CUdeviceptr base = reserve(1ul << 35);
  auto first = create(step), second = create(2 * step);
  map(base, step, first);
  // The mapping keeps the memory alive.
  OK(D(cuMemRelease)(first));
  int *seam = map(base + step, 2 * step, second) - N / 2;
  fill(seam, N, 3);
  HOLDS(seam, N, 3 + i);
  auto bytes = pattern(3 * step);
  OK(D(cuMemcpyHtoD)(base, bytes.data(), bytes.size()));
  SAME_BYTES(download((Byte *)base, bytes.size()).data(), bytes.data(), bytes.size());

  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, seam)).type, cudaMemoryTypeDevice);
  CUmemLocation gpu = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  EQ(GET(unsigned long long, D(cuMemGetAccess)(&out, &gpu, base)), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EQ(GET(CUmemGenericAllocationHandle, D(cuMemRetainAllocationHandle)(&out, (void *)(base + step + 5))), second);
  EQ(GET(CUmemAllocationProp, D(cuMemGetAllocationPropertiesFromHandle)(&out, second)).location.type,
     CU_MEM_LOCATION_TYPE_DEVICE);
  OK(D(cuMemRelease)(second));
  OK(D(cuMemRelease)(second));
  // One call may undo several mappings.
  OK(D(cuMemUnmap)(base, 3 * step));
  OK(D(cuMemAddressFree)(base, 1ul << 35));
}

CASE(aliases_and_remapping) {
  start_driver();
  size_t size = granule();
  auto handle = create(size), other = create(size);
  CUdeviceptr first = reserve(size), second = reserve(size);
  fill(map(first, size, handle), N, 10);
  HOLDS(map(second, size, handle), N, 10 + i);
  OK(D(cuMemUnmap)(first, size));
  OK(D(cuMemUnmap)(second, size));
  fill(map(first, size, other), N, 500);
  HOLDS(map(second, size, handle), N, 10 + i);
  HOLDS(first, N, 500 + i);
}

CASE(bad_requests) {
  start_driver();
  size_t size = granule();
  CUmemAllocationProp properties = device_memory();
  CUmemGenericAllocationHandle handle = create(size), refused;
  CUdeviceptr base = reserve(4 * size), pointer;
  constexpr CUresult INVALID = CUDA_ERROR_INVALID_VALUE;
  FAILS(D(cuMemCreate)(&refused, size + 1, &properties, 0), INVALID);
  FAILS(D(cuMemCreate)(&refused, 0, &properties, 0), INVALID);
  FAILS(D(cuMemCreate)(&refused, 1ul << 40, &properties, 0), CUDA_ERROR_OUT_OF_MEMORY);
  FAILS(D(cuMemAddressReserve)(&pointer, 1000, 0, 0, 0), INVALID);
  FAILS(D(cuMemAddressReserve)(&pointer, size, 3 * size, 0, 0), INVALID);
  EQ(GET(CUdeviceptr, D(cuMemAddressReserve)(&out, size, 1 << 30, 0, 0)) % (1 << 30), 0);
  FAILS(D(cuMemMap)(base + 4096, size, 0, handle, 0), INVALID);
  CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  FAILS(D(cuMemSetAccess)(base, size, &access, 1), INVALID);
  FAILS(D(cuMemsetD8)(base, 0, 4), INVALID);
  int *mapped = map(base, size, handle);
  FAILS(D(cuMemMap)(base, size, 0, handle, 0), INVALID);
  FAILS(D(cuMemFree)(base), INVALID);
  FAILS(D(cuMemAddressFree)(base, 4 * size), INVALID);
  FAILS(D(cuMemRetainAllocationHandle)(&refused, on_device()), INVALID);
  fill(mapped, N, 1);
  HOLDS(mapped, N, 1 + i);
}

CASE(unmapped_memory_faults) {
  start_driver();
  size_t size = granule();
  int *memory = map(reserve(size), size, create(size));
  fill(memory, N, 1);
  OK(cudaDeviceSynchronize());
  OK(D(cuMemUnmap)(address(memory), size));
  fill(memory, N, 2);
  FAILS(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
}

CASE(read_only_memory_faults_on_a_store) {
  start_driver();
  size_t size = granule();
  auto handle = create(size);
  int *writable = map(reserve(size), size, handle),
      *readable = map(reserve(size), size, handle, CU_MEM_ACCESS_FLAGS_PROT_READ);
  int *copy = on_device(N);
  fill(writable, N, 1);
  copy_by_kernel(copy, readable, N);
  HOLDS(copy, N, 1 + i);
  fill(readable, N, 2);
  FAILS(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
}

// NCCL asks for this as it starts, if the device says that it can.
CASE(memory_located_on_the_host, "alone") {
  start_driver();
  constexpr size_t SIZE = 64 * MiB;
  CUmemAllocationProp properties = {
      CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}};
  CUmemGenericAllocationHandle handle;
  size_t before = free_bytes();
  CUresult status = D(cuMemCreate)(&handle, SIZE, &properties, 0);
  TRUE(free_bytes() > before - SIZE / 2);
  if (!attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)) {
    FAILS(status, CUDA_ERROR_NOT_SUPPORTED);
    return;
  }
  MUST(status);
  int *memory = map(reserve(SIZE), SIZE, handle);
  CUmemAccessDesc host = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  MUST(D(cuMemSetAccess)(address(memory), SIZE, &host, 1));
  fill(memory, N, 4);
  OK(cudaDeviceSynchronize());
  EACH(N, memory[i], 4 + i);
}
