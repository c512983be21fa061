// Stream-ordered allocation, from the default pool and from the program's own.

#include "support/gpu.h"

constexpr int N = 64;

static int *allocate(size_t size, cudaStream_t stream, cudaMemPool_t pool = nullptr) {
  int *memory;
  MUST(pool ? cudaMallocFromPoolAsync(&memory, size, pool, stream) : cudaMallocAsync(&memory, size, stream));
  return memory;
}

static cudaMemPool_t new_pool(size_t most_bytes = 0) {
  cudaMemPoolProps properties = {cudaMemAllocationTypePinned, cudaMemHandleTypeNone, {cudaMemLocationTypeDevice, 0}};
  properties.maxSize = most_bytes;
  cudaMemPool_t pool;
  MUST(cudaMemPoolCreate(&pool, &properties));
  return pool;
}

static size_t figure(cudaMemPool_t pool, cudaMemPoolAttr which) {
  return GET(size_t, cudaMemPoolGetAttribute(pool, which, &out));
}

CASE(allocate_use_and_free_in_order) {
  int *result = on_device(20 * N);
  cudaStream_t stream = new_stream();
  for (int round = 0; round < 20; round++) {
    int *scratch = allocate((round % 3 + 1) * MiB, stream);
    fill(scratch, N, round * N, stream);
    copy_by_kernel(result + round * N, scratch, N, stream);
    OK(cudaFreeAsync(scratch, stream));
  }
  HOLDS(result, 20 * N, i);
  // Either kind of free takes either kind of allocation.
  OK(cudaFreeAsync(result, stream));
  int *pooled = allocate(100, stream);
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, pooled)).type, cudaMemoryTypeDevice);
  OK(cudaStreamSynchronize(stream));
  OK(cudaFree(pooled));
  FAILS(cudaMallocAsync(&pooled, 1ul << 44, stream), cudaErrorMemoryAllocation);
  FAILS(cudaFreeAsync(&pooled, stream), cudaErrorInvalidValue);
  OK(cudaFreeAsync(nullptr, stream));
  OK(cudaStreamSynchronize(stream));
}

CASE(another_stream_does_not_get_memory_still_in_use) {
  int *result = on_device(N);
  cudaStream_t slow = new_stream(cudaStreamNonBlocking), fast = new_stream(cudaStreamNonBlocking);
  int *first = allocate(MiB, slow);
  fill(first, N, 5, slow);
  Gate gate(slow);
  copy_by_kernel(result, first, N, slow);
  OK(cudaFreeAsync(first, slow));
  // The pool may give other memory, or the same and make this stream wait.
  fill(allocate(MiB, fast), N, -900, fast);
  sleep_ms(50);
  gate.open();
  OK(cudaDeviceSynchronize());
  HOLDS(result, N, 5 + i);
}

CASE(own_pool_keeps_and_trims) {
  cudaMemPool_t pool = new_pool(), standard = GET(cudaMemPool_t, cudaDeviceGetDefaultMemPool(&out, 0));
  cudaStream_t stream = new_stream();
  EQ(GET(cudaMemPool_t, cudaDeviceGetMemPool(&out, 0)), standard);
  EQ(figure(pool, cudaMemPoolAttrReleaseThreshold), 0);
  size_t keep = ~0ul, zero = 0;
  OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
  EQ(figure(pool, cudaMemPoolAttrReleaseThreshold), keep);
  cudaMemLocation gpu = {cudaMemLocationTypeDevice, 0};
  EQ(GET(cudaMemAccessFlags, cudaMemPoolGetAccess(&out, pool, &gpu)), cudaMemAccessFlagsProtReadWrite);

  int *first = allocate(8 * MiB, stream, pool);
  OK(cudaDeviceSetMemPool(0, pool));
  int *second = allocate(4 * MiB, stream);
  EQ(GET(CUmemoryPool, D(cuPointerGetAttribute)(&out, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address(second))), pool);
  EQ(figure(pool, cudaMemPoolAttrUsedMemCurrent), 12 * MiB);
  EQ(figure(standard, cudaMemPoolAttrUsedMemCurrent), 0);
  OK(cudaFreeAsync(first, stream));
  OK(cudaFreeAsync(second, stream));
  OK(cudaStreamSynchronize(stream));
  EQ(figure(pool, cudaMemPoolAttrUsedMemCurrent), 0);
  EQ(figure(pool, cudaMemPoolAttrUsedMemHigh), 12 * MiB);
  TRUE(figure(pool, cudaMemPoolAttrReservedMemCurrent) >= 12 * MiB);
  OK(cudaMemPoolTrimTo(pool, 0));
  EQ(figure(pool, cudaMemPoolAttrReservedMemCurrent), 0);
  OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrUsedMemHigh, &zero));
  EQ(figure(pool, cudaMemPoolAttrUsedMemHigh), 0);

  // An allocation outlives its pool, and the device goes back to the default one.
  int *survivor = allocate(MiB, stream);
  OK(cudaMemPoolDestroy(pool));
  EQ(GET(cudaMemPool_t, cudaDeviceGetMemPool(&out, 0)), standard);
  fill(survivor, N, 2, stream);
  HOLDS(survivor, N, 2 + i);
  OK(cudaFreeAsync(survivor, stream));
  FAILS(cudaMemPoolDestroy(standard), cudaErrorInvalidValue);
}

CASE(pool_with_a_largest_size) {
  cudaMemPool_t pool = new_pool(64 * MiB);
  int *memory = allocate(48 * MiB, 0, pool), *more;
  FAILS(cudaMallocFromPoolAsync(&more, 256 * MiB, pool, 0), cudaErrorMemoryAllocation);
  fill(memory, N, 1);
  HOLDS(memory, N, 1 + i);
}
