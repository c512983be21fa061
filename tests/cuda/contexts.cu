// Devices; primary, created and green contexts; reset; limits; and peers.

#include "support/gpu.h"

constexpr int N = 64;
constexpr size_t BYTES = N * sizeof(int);

static CUcontext current() { return GET(CUcontext, D(cuCtxGetCurrent)(&out)); }

static CUcontext new_context() {
  CUcontext context;
  MUST(D(cuCtxCreate)(&context, nullptr, 0, 0));
  return context;
}

static bool primary_is_active() {
  unsigned flags;
  return GET(int, D(cuDevicePrimaryCtxGetState)(0, &flags, &out));
}

CASE(devices_describe_themselves) {
  auto properties = GET(cudaDeviceProp, cudaGetDeviceProperties(&out, 0));
  char name[256], bus[32], cut[6] = "?????";
  OK(D(cuDeviceGetName)(name, sizeof name, 0));
  SAME_TEXT(properties.name, name);
  OK(D(cuDeviceGetName)(cut, 4, 0));
  TRUE(!strncmp(cut, name, 3) && cut[4] == '?');
  EQ(properties.warpSize, 32);
  EQ(properties.maxThreadsPerBlock, 1024);
  EQ(properties.unifiedAddressing, 1);
  EQ(properties.major, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
  EQ(properties.totalGlobalMem, GET(size_t, D(cuDeviceTotalMem)(&out, 0)));
  OK(D(cuDeviceGetPCIBusId)(bus, sizeof bus, 0));
  unsigned domain, number, slot;
  EQ(sscanf(bus, "%x:%x:%x", &domain, &number, &slot), 3);
  TRUE(domain == properties.pciDomainID && number == properties.pciBusID && slot == properties.pciDeviceID);
  EQ(GET(CUdevice, D(cuDeviceGetByPCIBusId)(&out, bus)), 0);
  // Looking does not start a context, which would cost memory on every GPU.
  EQ(primary_is_active(), false);

  size_t free, total;
  OK(cudaMemGetInfo(&free, &total));
  TRUE(0 < free && free <= total);
  EQ(total, properties.totalGlobalMem);
  int count = GET(int, cudaGetDeviceCount(&out)), value;
  FAILS(D(cuDeviceGet)(&value, count), CUDA_ERROR_INVALID_DEVICE);
  FAILS(D(cuDeviceGet)(&value, -1), CUDA_ERROR_INVALID_DEVICE);
  FAILS(D(cuDeviceGetAttribute)(&value, CU_DEVICE_ATTRIBUTE_WARP_SIZE, count), CUDA_ERROR_INVALID_DEVICE);
  FAILS(D(cuDeviceGetAttribute)(&value, (CUdevice_attribute)9999, 0), CUDA_ERROR_INVALID_VALUE);
  FAILS(cudaSetDevice(count), cudaErrorInvalidDevice);
}

CASE(primary_context_is_counted) {
  MUST(D(cuInit)(0));
  OK(D(cuDevicePrimaryCtxSetFlags)(0, CU_CTX_SCHED_YIELD));
  CUcontext primary = start_driver();
  EQ(GET(CUcontext, D(cuDevicePrimaryCtxRetain)(&out, 0)), primary);
  EQ(GET(unsigned, D(cuCtxGetFlags)(&out)) & CU_CTX_SCHED_MASK, CU_CTX_SCHED_YIELD);
  auto word = GET(CUdeviceptr, D(cuMemAlloc)(&out, 4));
  OK(D(cuMemsetD32)(word, 9, 1));
  FAILS(D(cuCtxDestroy)(primary), CUDA_ERROR_INVALID_CONTEXT);
  OK(D(cuDevicePrimaryCtxRelease)(0));
  EQ(primary_is_active(), true);
  EQ(GET(int, D(cuMemcpyDtoH)(&out, word, 4)), 9);
  OK(D(cuDevicePrimaryCtxRelease)(0));
  EQ(primary_is_active(), false);
  FAILS(D(cuMemAlloc)(&word, 4), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  FAILS(D(cuDevicePrimaryCtxRelease)(0), CUDA_ERROR_INVALID_CONTEXT);
  EQ(start_driver(), primary);
  word = GET(CUdeviceptr, D(cuMemAlloc)(&out, 4));
  OK(D(cuMemsetD32)(word, 10, 1));
  EQ(GET(int, D(cuMemcpyDtoH)(&out, word, 4)), 10);
}

CASE(created_contexts_form_a_stack) {
  MUST(D(cuInit)(0));
  CUcontext first = new_context(), second = new_context();
  EQ(current(), second);
  TRUE(GET(unsigned long long, D(cuCtxGetId)(first, &out)) != GET(unsigned long long, D(cuCtxGetId)(second, &out)));
  TRUE(GET(unsigned, D(cuCtxGetApiVersion)(first, &out)) >= 3020);
  // The runtime works in whichever context is current.
  int *of_second = on_device(N);
  cudaEvent_t event = new_event();
  fill(of_second, N, 2);
  OK(cudaEventRecord(event));
  EQ(GET(CUcontext, D(cuCtxPopCurrent)(&out)), second);
  EQ(current(), first);
  int *of_first = on_device(N);
  EQ(primary_is_active(), false);
  EQ(GET(CUcontext, D(cuPointerGetAttribute)(&out, CU_POINTER_ATTRIBUTE_CONTEXT, address(of_second))), second);
  // Another context's event can be waited for, but not recorded.
  FAILS(D(cuEventRecord)(event, 0), CUDA_ERROR_INVALID_HANDLE);
  OK(D(cuStreamWaitEvent)(0, event, 0));
  OK(D(cuMemcpyPeer)(address(of_first), first, address(of_second), second, BYTES));
  HOLDS(of_first, N, 2 + i);

  OK(D(cuCtxPushCurrent)(second));
  on_another_thread([&] { OK(D(cuCtxDestroy)(second)); });
  FAILS(D(cuCtxSynchronize)(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
  OK(D(cuCtxPopCurrent)(nullptr));
  FAILS(D(cuMemFree)(address(of_second)), CUDA_ERROR_INVALID_VALUE);
  add(of_first, N, 1);
  HOLDS(of_first, N, 3 + i);
  OK(D(cuCtxDestroy)(first));
  EQ(current(), nullptr);
  FAILS(D(cuCtxPopCurrent)(nullptr), CUDA_ERROR_INVALID_CONTEXT);
  FAILS(D(cuCtxPushCurrent)(nullptr), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuCtxCreate)(&first, nullptr, 0, 99), CUDA_ERROR_INVALID_DEVICE);
}

CASE(context_events) {
  CUcontext context = start_driver();
  int *device = on_device(N);
  cudaStream_t first = new_stream(cudaStreamNonBlocking), second = new_stream(cudaStreamNonBlocking);
  cudaEvent_t everything = new_event(cudaEventDisableTiming);
  Gate gate(first);
  fill(device, N, 1, first);
  OK(D(cuCtxRecordEvent)(context, everything));
  OK(D(cuCtxWaitEvent)(context, everything));
  add(device, N, 10, second);
  FAILS(cudaEventQuery(everything), cudaErrorNotReady);
  gate.open();
  OK(cudaStreamSynchronize(second));
  HOLDS(device, N, 11 + i);
}

__device__ int generation = 1;

CASE(reset_forgets_everything) {
  size_t stack_bytes = GET(size_t, cudaDeviceGetLimit(&out, cudaLimitStackSize));
  for (int round = 0; round < 2; round++) {
    EQ(GET(size_t, cudaDeviceGetLimit(&out, cudaLimitStackSize)), stack_bytes);
    EQ(GET(int, cudaMemcpyFromSymbol(&out, generation, sizeof out)), 1);
    int *device = upload(std::vector<int>(N, round)), *host = pinned(N), changed = 5;
    cudaStream_t stream = new_stream();
    add(device, N, 3, stream);
    OK(cudaMemcpyAsync(host, device, BYTES, cudaMemcpyDeviceToHost, stream));
    OK(cudaStreamSynchronize(stream));
    EACH(N, host[i], round + 3);
    OK(cudaMemcpyToSymbol(generation, &changed, sizeof changed));
    OK(cudaDeviceSetLimit(cudaLimitStackSize, 2 * stack_bytes));
    OK(cudaDeviceReset());
    EQ(primary_is_active(), false);
    EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, device)).type, cudaMemoryTypeUnregistered);
    EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, host)).type, cudaMemoryTypeUnregistered);
  }
}

CASE(ending_a_context_gives_memory_back, "alone") {
  start_driver();
  size_t before = free_bytes();
  CUcontext context = new_context();
  on_device<Byte>(512 * MiB);
  TRUE(free_bytes() <= before - 512 * MiB);
  OK(D(cuCtxDestroy)(context));
  TRUE(free_bytes() >= before - 64 * MiB);
  on_device<Byte>(512 * MiB);
  OK(cudaDeviceReset());
  TRUE(free_bytes() >= before - 64 * MiB);
}

CASE(limits_and_settings) {
  start_driver();
  auto limit = [](CUlimit which) { return GET(size_t, D(cuCtxGetLimit)(&out, which)); };
  EQ(limit(CU_LIMIT_STACK_SIZE), 1024);
  EQ(limit(CU_LIMIT_MALLOC_HEAP_SIZE), 8 * MiB);
  OK(D(cuCtxSetLimit)(CU_LIMIT_STACK_SIZE, 2048));
  OK(D(cuCtxSetLimit)(CU_LIMIT_MALLOC_HEAP_SIZE, 16 * MiB));
  OK(D(cuCtxSetLimit)(CU_LIMIT_PRINTF_FIFO_SIZE, 16 * MiB));
  EQ(limit(CU_LIMIT_STACK_SIZE), 2048);
  EQ(limit(CU_LIMIT_MALLOC_HEAP_SIZE), 16 * MiB);
  EQ(limit(CU_LIMIT_PRINTF_FIFO_SIZE), 16 * MiB);
  FAILS(D(cuCtxSetLimit)(CU_LIMIT_STACK_SIZE, 1ul << 30), CUDA_ERROR_INVALID_VALUE);
  EQ(limit(CU_LIMIT_STACK_SIZE), 2048);
  FAILS(D(cuCtxSetLimit)((CUlimit)99, 1), CUDA_ERROR_INVALID_VALUE);
  OK(D(cuCtxSetFlags)(CU_CTX_SCHED_BLOCKING_SYNC));
  EQ(GET(unsigned, D(cuCtxGetFlags)(&out)) & CU_CTX_SCHED_MASK, CU_CTX_SCHED_BLOCKING_SYNC);
  OK(D(cuCtxResetPersistingL2Cache)());
  int *device = on_device(N);
  fill(device, N, 1);
  HOLDS(device, N, 1 + i);
}

CASE(cache_preference_is_kept) {
  start_driver();
  OK(D(cuCtxSetCacheConfig)(CU_FUNC_CACHE_PREFER_SHARED));
  EQ(GET(CUfunc_cache, D(cuCtxGetCacheConfig)(&out)), CU_FUNC_CACHE_PREFER_SHARED);
  FAILS(D(cuCtxGetCacheConfig)(nullptr), CUDA_ERROR_INVALID_VALUE);
}

CASE(green_context) {
  CUcontext primary = start_driver();
  int *device = on_device(N);
  auto whole = GET(CUdevResource, D(cuDeviceGetDevResource)(0, &out, CU_DEV_RESOURCE_TYPE_SM));
  EQ(whole.sm.smCount, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
  CUdevResource part = {}, rest = {};
  unsigned groups = 1;
  MUST(D(cuDevSmResourceSplitByCount)(&part, &groups, &whole, &rest, 0, 8));
  TRUE(groups == 1 && part.sm.smCount >= 8 && part.sm.smCount + rest.sm.smCount <= whole.sm.smCount);
  CUgreenCtx green;
  MUST(D(cuGreenCtxCreate)(&green, GET(CUdevResourceDesc, D(cuDevResourceGenerateDesc)(&out, &part, 1)), 0,
                           CU_GREEN_CTX_DEFAULT_STREAM));
  EQ(GET(CUdevResource, D(cuGreenCtxGetDevResource)(green, &out, CU_DEV_RESOURCE_TYPE_SM)).sm.smCount, part.sm.smCount);
  auto stream = GET(CUstream, D(cuGreenCtxStreamCreate)(&out, green, CU_STREAM_NON_BLOCKING, 0));
  EQ(GET(CUgreenCtx, D(cuStreamGetGreenCtx)(stream, &out)), green);
  EQ(GET(CUgreenCtx, D(cuStreamGetGreenCtx)(new_stream(), &out)), nullptr);
  OK(D(cuCtxSetCurrent)(GET(CUcontext, D(cuCtxFromGreenCtx)(&out, green))));
  EQ(GET(CUdevResource, D(cuCtxGetDevResource)(current(), &out, CU_DEV_RESOURCE_TYPE_SM)).sm.smCount, part.sm.smCount);
  fill(device, N, 6, stream);
  OK(cudaStreamSynchronize(stream));
  OK(D(cuStreamDestroy)(stream));
  OK(D(cuCtxSetCurrent)(primary));
  OK(D(cuGreenCtxDestroy)(green));
  HOLDS(device, N, 6 + i);
}

CASE(two_devices_and_peer_copies, "all-gpus") {
  need_two_gpus();
  int *first = on_device(N);
  cudaEvent_t filled = new_event();
  fill(first, N, 10);
  OK(cudaEventRecord(filled));
  OK(cudaSetDevice(1));
  EQ(GET(CUdevice, D(cuCtxGetDevice)(&out)), 1);
  int *second = on_device(N);
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, second)).device, 1);
  cudaStream_t stream = new_stream();
  OK(cudaStreamWaitEvent(stream, filled));
  OK(cudaMemcpyPeerAsync(second, 1, first, 0, BYTES, stream));
  add(second, N, 5, stream);
  HOLDS(second, N, 15 + i);
  OK(cudaMemcpy(first, second, BYTES, cudaMemcpyDefault));
  OK(cudaDeviceSynchronize());
  HOLDS(first, N, 15 + i);
  OK(cudaSetDevice(0));
  FAILS(cudaEventRecord(filled, stream), cudaErrorInvalidResourceHandle);
}

CASE(peer_access_works_if_it_is_advertised, "all-gpus") {
  need_two_gpus();
  OK(cudaSetDevice(1));
  int *before = on_device(N);
  OK(cudaSetDevice(0));
  EQ(GET(int, cudaDeviceCanAccessPeer(&out, 0, 0)), 0);
  FAILS(cudaDeviceDisablePeerAccess(1), cudaErrorPeerAccessNotEnabled);
  if (!GET(int, cudaDeviceCanAccessPeer(&out, 0, 1))) {
    FAILS(cudaDeviceEnablePeerAccess(1, 0), cudaErrorPeerAccessUnsupported);
    return;
  }
  EQ(GET(int, cudaDeviceGetP2PAttribute(&out, cudaDevP2PAttrAccessSupported, 0, 1)), 1);
  OK(cudaDeviceEnablePeerAccess(1, 0));
  FAILS(cudaDeviceEnablePeerAccess(1, 0), cudaErrorPeerAccessAlreadyEnabled);
  OK(cudaSetDevice(1));
  int *after = on_device(64 * MiB / sizeof(int));
  OK(cudaSetDevice(0));
  fill(before, N, 1);
  copy_by_kernel(after, before, N);
  OK(cudaDeviceSynchronize());
  HOLDS(after, N, 1 + i);
  OK(cudaDeviceDisablePeerAccess(1));
}
