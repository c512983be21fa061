// Host and managed memory from pools, and host memory from the virtual memory calls.

#include "support/virtual_memory.h"

constexpr int N = 64;
constexpr CUmemLocation HOST = {CU_MEM_LOCATION_TYPE_HOST, 0}, NODE = {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0},
                        GPU = {CU_MEM_LOCATION_TYPE_DEVICE, 0};

static void need(CUdevice_attribute which) {
  start_driver();
  if (!attribute(which)) check::skip("the device does not offer it");
}

static CUmemoryPool new_pool(CUmemLocation location, CUmemAllocationType kind) {
  CUmemPoolProps properties = {kind, CU_MEM_HANDLE_TYPE_NONE, location};
  CUmemoryPool pool;
  MUST(D(cuMemPoolCreate)(&pool, &properties));
  CUmemAccessDesc access = {GPU, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  if (kind == CU_MEM_ALLOCATION_TYPE_PINNED) OK(D(cuMemPoolSetAccess)(pool, &access, 1));
  return pool;
}

static int *allocate(CUmemoryPool pool, CUstream stream) {
  CUdeviceptr memory;
  MUST(D(cuMemAllocFromPoolAsync)(&memory, MiB, pool, stream));
  return (int *)memory;
}

static size_t figure(CUmemoryPool pool, CUmemPool_attribute which) {
  return GET(size_t, D(cuMemPoolGetAttribute)(pool, which, &out));
}

static void expect_pool_works(CUmemoryPool pool, cudaMemoryType type) {
  cudaStream_t stream = new_stream(cudaStreamNonBlocking), other = new_stream(cudaStreamNonBlocking);
  int *memory = allocate(pool, stream), *seen = on_device(N);
  OK(cudaDeviceSynchronize());
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, memory + 1)).type, type);
  EQ(GET(CUmemoryPool, D(cuPointerGetAttribute)(&out, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address(memory))), pool);
  EQ(figure(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), MiB);
  for (int i = 0; i < N; i++) memory[i] = i;
  add(memory, N, 5, stream);
  OK(cudaStreamSynchronize(stream));
  EACH(N, memory[i], i + 5);

  // Freeing does not wait, and another stream does not get the memory too soon.
  Gate gate(stream);
  copy_by_kernel(seen, memory, N, stream);
  OK(cudaFreeAsync(memory, stream));
  int *next = allocate(pool, other);
  fill(next, N, -900, other);
  sleep_ms(50);
  gate.open();
  OK(cudaDeviceSynchronize());
  HOLDS(seen, N, i + 5);
  EACH(N, next[i], i - 900);
  OK(cudaFree(next));
  OK(cudaDeviceSynchronize());
  OK(D(cuMemPoolTrimTo)(pool, 0));
  // Driver 580 still counts some of it as used.
  EQ(figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
}

CASE(pool_on_the_host) {
  need(CU_DEVICE_ATTRIBUTE_HOST_MEMORY_POOLS_SUPPORTED);
  CUmemoryPool pool = new_pool(HOST, CU_MEM_ALLOCATION_TYPE_PINNED);
  expect_pool_works(pool, cudaMemoryTypeHost);
  CUmemLocation host = HOST;
  EQ(GET(CUmemAccess_flags, D(cuMemPoolGetAccess)(&out, pool, &host)), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  auto standard = GET(CUmemoryPool, D(cuMemGetDefaultMemPool)(&out, &host, CU_MEM_ALLOCATION_TYPE_PINNED));
  OK(D(cuMemSetMemPool)(&host, CU_MEM_ALLOCATION_TYPE_PINNED, pool));
  EQ(GET(CUmemoryPool, D(cuMemGetMemPool)(&out, &host, CU_MEM_ALLOCATION_TYPE_PINNED)), pool);
  FAILS(D(cuDeviceSetMemPool)(0, pool), CUDA_ERROR_INVALID_VALUE);
  OK(D(cuMemPoolDestroy)(pool));
  EQ(GET(CUmemoryPool, D(cuMemGetMemPool)(&out, &host, CU_MEM_ALLOCATION_TYPE_PINNED)), standard);
  CUmemPoolProps shared = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, HOST};
  FAILS(D(cuMemPoolCreate)(&pool, &shared), CUDA_ERROR_INVALID_VALUE);
}

CASE(pool_on_a_numa_node) {
  need(CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED);
  expect_pool_works(new_pool(NODE, CU_MEM_ALLOCATION_TYPE_PINNED), cudaMemoryTypeHost);
}

CASE(pool_of_managed_memory) {
  need(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY);
  expect_pool_works(new_pool(GPU, CU_MEM_ALLOCATION_TYPE_MANAGED), cudaMemoryTypeManaged);
}

static CUresult open_to_host(int *memory, size_t size) {
  CUmemAccessDesc host = {NODE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return D(cuMemSetAccess)(address(memory), size, &host, 1);
}

CASE(mapping_keeps_its_data_through_copies_and_remapping) {
  need(CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  size_t size = granule();
  CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, NODE};
  auto first = create(size, properties), second = create(size, properties);
  EQ(GET(CUmemAllocationProp, D(cuMemGetAllocationPropertiesFromHandle)(&out, first)).location.type, NODE.type);
  CUdeviceptr base = reserve(2 * size);
  int *memory = map(base, size, first), *seam = map(base + size, size, second) - N / 2, *device = on_device(N);
  fill(seam, N, 1);
  OK(cudaDeviceSynchronize());
  MUST(open_to_host(memory, 2 * size));
  EACH(N, seam[i], 1 + i);
  EQ(GET(unsigned long long, D(cuMemGetAccess)(&out, &NODE, base)), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, memory)).type, cudaMemoryTypeHost);

  for (int i = 0; i < N; i++) seam[i] = 2 * i;
  OK(cudaMemcpy(device, seam, N * 4, cudaMemcpyDefault));
  add(device, N, 3);
  OK(cudaMemcpyAsync(memory, device, N * 4, cudaMemcpyDefault));
  OK(cudaStreamSynchronize(0));
  EACH(N, memory[i], 2 * i + 3);

  memory[0] = 77;
  OK(D(cuMemUnmap)(base, 2 * size));
  int *elsewhere = map(reserve(size), size, first);
  copy_by_kernel(device, elsewhere, N);
  HOLDS(device, N, i ? 2 * i + 3 : 77);
  OK(D(cuMemAddressFree)(base, 2 * size));
}

static const CUmemAllocationProp SHAREABLE = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                              NODE};

static CUresult export_to(int *file, CUmemGenericAllocationHandle handle) {
  return D(cuMemExportToShareableHandle)(file, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

// As NCCL's ranks do where their GPUs have no peer access.
CASE(kernels_of_two_processes_share_it) {
  need(CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  auto handle = create(granule(), SHAREABLE);
  int *memory = map(reserve(granule()), granule(), handle), *seen = on_device(N);
  fill(memory, N, 10);
  OK(cudaDeviceSynchronize());
  Peer other({"add_to_host_memory"});
  other.send_descriptor(GET(int, export_to(&out, handle)));
  other.await();
  copy_by_kernel(seen, memory, N);
  HOLDS(seen, N, 15 + i);
}

HELPER(add_to_host_memory) {
  start_driver();
  Peer parent = Peer::parent();
  void *file = (void *)(long)parent.receive_descriptor();
  CUmemGenericAllocationHandle handle;
  MUST(D(cuMemImportFromShareableHandle)(&handle, file, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  add(map(reserve(granule()), granule(), handle), N, 5);
  OK(cudaDeviceSynchronize());
  parent.signal();
}

CASE(processors_of_two_processes_may_not_share_it, "outboard") {
  need(CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
  size_t size = granule();
  auto opened = create(size, SHAREABLE), exported = create(size, SHAREABLE);
  int file;
  OK(open_to_host(map(reserve(size), size, opened), size));
  OK(export_to(&file, exported));
  Capture errors(STDERR_FILENO);
  FAILS(export_to(&file, opened), CUDA_ERROR_NOT_SUPPORTED);
  FAILS(open_to_host(map(reserve(size), size, exported), size), CUDA_ERROR_NOT_SUPPORTED);
  EQ(count_of(errors.finish(), "shared between processes"), 1);
}
