// Memory and events that two processes share. Each case has a helper, which is the other process.

#include "support/virtual_memory.h"

constexpr int N = 64;

HELPER(open_memory) {
  Peer parent = Peer::parent();
  OK(cudaFree(nullptr));
  int *shared;
  MUST(cudaIpcOpenMemHandle((void **)&shared, parent.receive<cudaIpcMemHandle_t>(), cudaIpcMemLazyEnablePeerAccess));
  HOLDS(shared, N, 7 + i);
  add(shared, N, 100);
  OK(cudaDeviceSynchronize());
  parent.signal();
  parent.await();
  HOLDS(shared, N, 1107 + i);
  OK(cudaIpcCloseMemHandle(shared));
  FAILS(cudaIpcCloseMemHandle(shared), cudaErrorInvalidValue);
}

CASE(memory_handle) {
  // The shared allocation lies between two that are not.
  int *before = on_device(N), *shared = on_device(N), *after = on_device(N);
  fill(shared, N, 7);
  OK(cudaDeviceSynchronize());
  cudaIpcMemHandle_t handle, invented = {};
  MUST(cudaIpcGetMemHandle(&handle, shared));
  {
    Peer child({"open_memory"});
    child.send(handle);
    child.await();
    HOLDS(shared, N, 107 + i);
    add(shared, N, 1000);
    OK(cudaDeviceSynchronize());
    child.signal();
  }
  HOLDS(shared, N, 1107 + i);
  HOLDS(before, N, 0);
  HOLDS(after, N, 0);
  CUdeviceptr opened;
  FAILS(D(cuIpcOpenMemHandle)(&opened, *(CUipcMemHandle *)&handle, 1), CUDA_ERROR_INVALID_CONTEXT);
  FAILS(D(cuIpcOpenMemHandle)(&opened, *(CUipcMemHandle *)&invented, 1), CUDA_ERROR_INVALID_VALUE);
  FAILS(cudaIpcGetMemHandle(&handle, &opened), cudaErrorInvalidValue);
  OK(cudaFree(shared));
}

HELPER(open_event) {
  Peer parent = Peer::parent();
  int *shared, *copy = on_device(N);
  cudaEvent_t filled;
  MUST(cudaIpcOpenMemHandle((void **)&shared, parent.receive<cudaIpcMemHandle_t>(), cudaIpcMemLazyEnablePeerAccess));
  MUST(cudaIpcOpenEventHandle(&filled, parent.receive<cudaIpcEventHandle_t>()));
  load_kernels();
  parent.signal();
  parent.await();
  FAILS(cudaEventQuery(filled), cudaErrorNotReady);
  OK(cudaStreamWaitEvent(0, filled));
  copy_by_kernel(copy, shared, N);
  parent.signal();
  HOLDS(copy, N, 30 + i);
  OK(cudaEventSynchronize(filled));
  OK(cudaEventDestroy(filled));
}

CASE(event_handle) {
  int *shared = on_device(N);
  cudaEvent_t filled = new_event(cudaEventInterprocess | cudaEventDisableTiming);
  cudaIpcEventHandle_t handle;
  FAILS(cudaIpcGetEventHandle(&handle, new_event()), cudaErrorInvalidResourceHandle);
  MUST(cudaIpcGetEventHandle(&handle, filled));
  Peer child({"open_event"});
  child.send(GET(cudaIpcMemHandle_t, cudaIpcGetMemHandle(&out, shared)));
  child.send(handle);
  child.await();
  Gate gate(0);
  fill(shared, N, 30);
  OK(cudaEventRecord(filled));
  child.signal();
  child.await();
}

HELPER(import_allocation) {
  Peer parent = Peer::parent();
  start_driver();
  CUmemGenericAllocationHandle handle;
  long descriptor = parent.receive_descriptor();
  MUST(D(cuMemImportFromShareableHandle)(&handle, (void *)descriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  close(descriptor);
  int *shared = map(reserve(granule()), granule(), handle);
  add(shared, N, 100);
  OK(cudaDeviceSynchronize());
  parent.signal();
  // The parent has let go by now.
  parent.await();
  HOLDS(shared, N, 102 + i);
}

CASE(allocation_by_descriptor) {
  start_driver();
  constexpr auto DESCRIPTOR = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  size_t size = granule();
  auto handle = create(size, device_memory(DESCRIPTOR));
  int *shared = map(reserve(size), size, handle), descriptor;
  fill(shared, N, 2);
  OK(cudaDeviceSynchronize());
  FAILS(D(cuMemExportToShareableHandle)(&descriptor, create(size), DESCRIPTOR, 0), CUDA_ERROR_INVALID_VALUE);
  MUST(D(cuMemExportToShareableHandle)(&descriptor, handle, DESCRIPTOR, 0));
  Peer child({"import_allocation"});
  child.send_descriptor(descriptor);
  close(descriptor);
  child.await();
  HOLDS(shared, N, 102 + i);
  OK(D(cuMemUnmap)(address(shared), size));
  OK(D(cuMemRelease)(handle));
  child.signal();
}

HELPER(import_pool) {
  Peer parent = Peer::parent();
  OK(cudaFree(nullptr));
  cudaMemPool_t pool;
  int *shared;
  MUST(cudaMemPoolImportFromShareableHandle(&pool, (void *)(long)parent.receive_descriptor(),
                                            cudaMemHandleTypePosixFileDescriptor, 0));
  cudaMemAccessDesc access = {{cudaMemLocationTypeDevice, 0}, cudaMemAccessFlagsProtReadWrite};
  OK(cudaMemPoolSetAccess(pool, &access, 1));
  auto exported = parent.receive<cudaMemPoolPtrExportData>();
  MUST(cudaMemPoolImportPointer((void **)&shared, pool, &exported));
  add(shared, N, 100);
  OK(cudaFreeAsync(shared, 0));
  OK(cudaDeviceSynchronize());
}

CASE(pool_by_descriptor) {
  cudaMemPoolProps properties = {
      cudaMemAllocationTypePinned, cudaMemHandleTypePosixFileDescriptor, {cudaMemLocationTypeDevice, 0}};
  cudaMemPool_t pool;
  int *shared, descriptor;
  MUST(cudaMemPoolCreate(&pool, &properties));
  MUST(cudaMemPoolExportToShareableHandle(&descriptor, pool, cudaMemHandleTypePosixFileDescriptor, 0));
  MUST(cudaMallocFromPoolAsync(&shared, N * sizeof(int), pool, 0));
  fill(shared, N, 3);
  OK(cudaDeviceSynchronize());
  {
    Peer child({"import_pool"});
    child.send_descriptor(descriptor);
    child.send(GET(cudaMemPoolPtrExportData, cudaMemPoolExportPointer(&out, shared)));
  }
  HOLDS(shared, N, 103 + i);
}
