// Streams and events order work as CUDA promises, and nothing reveals completion before its bytes have arrived.

#include "support/gpu.h"

constexpr int N = 64;
constexpr size_t BYTES = N * sizeof(int);

CASE(each_stream_keeps_its_order) {
  constexpr int STREAMS = 6;
  int *device = on_device(STREAMS * N), *host = pinned(STREAMS * N);
  cudaStream_t streams[STREAMS];
  for (auto &stream : streams) stream = new_stream(cudaStreamNonBlocking);
  for (int s = 0; s < STREAMS; s++) fill(device + s * N, N, s * N, streams[s]);
  for (int round = 0; round < 50; round++)
    for (int s = 0; s < STREAMS; s++) add(device + s * N, N, 2, streams[s]);
  for (int s = 0; s < STREAMS; s++)
    OK(cudaMemcpyAsync(host + s * N, device + s * N, BYTES, cudaMemcpyDefault, streams[s]));
  OK(cudaDeviceSynchronize());
  EACH(STREAMS * N, host[i], i + 100);
  for (auto stream : streams) OK(cudaStreamDestroy(stream));
}

CASE(thousands_of_launches_with_no_wait) {
  int *counter = on_device();
  for (int i = 0; i < 5000; i++) add_kernel<<<1, 1>>>(counter, 1, i);
  EQ(value_at(counter), 4999 * 2500);
}

CASE(events_order_streams) {
  int *first = on_device(N), *second = on_device(N);
  cudaStream_t producer = new_stream(cudaStreamNonBlocking), consumer = new_stream(cudaStreamNonBlocking);
  cudaEvent_t produced = new_event(cudaEventDisableTiming);
  Gate gate(producer);
  fill(first, N, 7, producer);
  OK(cudaEventRecord(produced, producer));
  OK(cudaStreamWaitEvent(consumer, produced));
  copy_by_kernel(second, first, N, consumer);
  FAILS(cudaEventQuery(produced), cudaErrorNotReady);
  FAILS(cudaStreamQuery(producer), cudaErrorNotReady);
  FAILS(cudaStreamQuery(consumer), cudaErrorNotReady);
  // The wait is for the record that was latest when it was made. Neither of these takes it back.
  OK(cudaEventRecord(produced, new_stream(cudaStreamNonBlocking)));
  OK(cudaEventSynchronize(produced));
  OK(cudaEventDestroy(produced));
  FAILS(cudaStreamQuery(consumer), cudaErrorNotReady);
  gate.open();
  OK(cudaStreamSynchronize(consumer));
  OK(cudaStreamQuery(consumer));
  HOLDS(second, N, 7 + i);
}

CASE(legacy_stream_orders_blocking_streams_only) {
  int *first = on_device(N), *second = on_device(N), *third = on_device(N), *apart = on_device(N);
  cudaStream_t before = new_stream(), after = new_stream(), free_running = new_stream(cudaStreamNonBlocking);
  Gate gate(before);
  fill(first, N, 1, before);
  copy_by_kernel(second, first, N, 0);
  copy_by_kernel(third, second, N, after);
  copy_by_kernel(apart, first, N, free_running);
  OK(cudaStreamSynchronize(free_running));
  FAILS(cudaStreamQuery(0), cudaErrorNotReady);
  FAILS(cudaStreamQuery(after), cudaErrorNotReady);
  gate.open();
  OK(cudaStreamSynchronize(after));
  HOLDS(third, N, 1 + i);
  HOLDS(apart, N, 0);
}

CASE(downloads_arrive_before_completion_shows) {
  constexpr int COUNT = 1 << 19;
  int *device = on_device(COUNT), *host = pinned(COUNT);
  cudaStream_t stream = new_stream(), other = new_stream();
  cudaEvent_t event = new_event();
  for (int way = 1; way <= 8; way++) {
    OK(D(cuMemsetD32Async)(address(device), way, COUNT, stream));
    OK(cudaMemcpyAsync(host, device, COUNT * sizeof(int), cudaMemcpyDeviceToHost, stream));
    OK(cudaEventRecord(event, stream));
    switch (way) {
      case 1: OK(cudaStreamSynchronize(stream)); break;
      case 2: OK(cudaEventSynchronize(event)); break;
      case 3: OK(cudaDeviceSynchronize()); break;
      case 4: TRUE(eventually([&] { return cudaStreamQuery(stream) == cudaSuccess; })); break;
      case 5: TRUE(eventually([&] { return cudaEventQuery(event) == cudaSuccess; })); break;
      case 6: OK(cudaStreamWaitEvent(other, event)), OK(cudaStreamSynchronize(other)); break;
      case 7: value_at(device); break;
      case 8: OK(cudaFree(device)); break;
    }
    EACH(COUNT, host[COUNT - 1 - i], way);
  }
}

CASE(work_starts_with_no_later_call) {
  int *device = on_device();
  static std::atomic<bool> ran;
  fill(device, 1, 9);
  OK(cudaLaunchHostFunc(0, [](void *) { ran = true; }, nullptr));
  TRUE(eventually([] { return ran.load(); }));
  EQ(value_at(device), 9);
}

CASE(event_times) {
  cudaStream_t stream = new_stream();
  cudaEvent_t start = new_event(), end = new_event(cudaEventBlockingSync), untimed = new_event(cudaEventDisableTiming);
  float milliseconds;
  OK(cudaEventQuery(start));
  OK(cudaEventSynchronize(start));
  OK(cudaStreamWaitEvent(stream, start));
  FAILS(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorInvalidResourceHandle);
  double began_s = now_s();
  OK(cudaEventRecord(start, stream));
  OK(cudaEventSynchronize(start));
  Gate gate(stream);
  OK(cudaEventRecord(end, stream));
  OK(cudaEventRecord(untimed, stream));
  FAILS(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorNotReady);
  sleep_ms(50);
  gate.open();
  OK(cudaStreamSynchronize(stream));
  // Both bounds follow from the order of things, however slow the machine is.
  OK(cudaEventElapsedTime(&milliseconds, start, end));
  TRUE(milliseconds >= 49);
  TRUE(milliseconds <= (now_s() - began_s) * 1000 + 1);
  TRUE(GET(float, cudaEventElapsedTime(&out, end, start)) <= -49);
  FAILS(cudaEventElapsedTime(&milliseconds, start, untimed), cudaErrorInvalidResourceHandle);
  FAILS(D(cuEventCreate)(&start, 0x80), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuEventCreate)(&start, CU_EVENT_INTERPROCESS), CUDA_ERROR_INVALID_VALUE);
}

CASE(destroyed_stream_finishes_its_work) {
  int *device = on_device(N), *host = pinned(N);
  cudaStream_t stream = new_stream(cudaStreamNonBlocking);
  Gate gate(stream);
  fill(device, N, 3, stream);
  OK(cudaMemcpyAsync(host, device, BYTES, cudaMemcpyDeviceToHost, stream));
  OK(cudaStreamDestroy(stream));
  gate.open();
  OK(cudaDeviceSynchronize());
  EACH(N, host[i], 3 + i);
}

CASE(flags_priorities_and_attributes) {
  int least, greatest;
  OK(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  EQ(least, 0);
  TRUE(greatest < 0);
  auto urgent = GET(cudaStream_t, cudaStreamCreateWithPriority(&out, cudaStreamNonBlocking, -100));
  auto plain = GET(cudaStream_t, cudaStreamCreateWithPriority(&out, 0, 100));
  EQ(GET(int, cudaStreamGetPriority(urgent, &out)), greatest);
  EQ(GET(int, cudaStreamGetPriority(plain, &out)), least);
  EQ(GET(unsigned, cudaStreamGetFlags(urgent, &out)), cudaStreamNonBlocking);
  EQ(GET(unsigned, cudaStreamGetFlags(plain, &out)), 0);
  EQ(GET(int, cudaStreamGetDevice(urgent, &out)), 0);
  EQ(GET(CUcontext, D(cuStreamGetCtx)(urgent, &out)), GET(CUcontext, D(cuCtxGetCurrent)(&out)));
  auto id = [](cudaStream_t stream) { return GET(unsigned long long, cudaStreamGetId(stream, &out)); };
  TRUE(id(urgent) != id(plain) && id(plain) != id(0) && id(0) != id(cudaStreamPerThread));
  EQ(id(0), id(cudaStreamLegacy));

  cudaStreamAttrValue value = {};
  value.syncPolicy = cudaSyncPolicyYield;
  OK(cudaStreamSetAttribute(urgent, cudaStreamAttributeSynchronizationPolicy, &value));
  OK(cudaStreamCopyAttributes(plain, urgent));
  value = GET(cudaStreamAttrValue, cudaStreamGetAttribute(plain, cudaStreamAttributeSynchronizationPolicy, &out));
  EQ(value.syncPolicy, cudaSyncPolicyYield);
  FAILS(D(cuStreamCreate)(&plain, 0x80), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuStreamDestroy)(nullptr), CUDA_ERROR_INVALID_HANDLE);
}

CASE(per_thread_streams) {
  int *held = on_device(N), *other = on_device(N);
  Gate gate(cudaStreamPerThread);
  fill(held, N, 1, cudaStreamPerThread);
  on_another_thread([&] {
    fill(other, N, 2, cudaStreamPerThread);
    OK(cudaStreamSynchronize(cudaStreamPerThread));
  });
  FAILS(cudaStreamQuery(cudaStreamPerThread), cudaErrorNotReady);
  // The legacy stream waits for it, as for any blocking stream.
  add(held, N, 10, cudaStreamLegacy);
  gate.open();
  HOLDS(held, N, 11 + i);
  HOLDS(other, N, 2 + i);
}

CASE(value_waits_and_writes) {
  int *device = on_device(N);
  auto *words = on_device<unsigned long long>(4);
  CUdeviceptr narrow = address(words), wide = address(words + 1), batched = address(words + 2);
  cudaStream_t waiter = new_stream(cudaStreamNonBlocking), writer = new_stream(cudaStreamNonBlocking);
  load_kernels();
  OK(D(cuStreamWaitValue32)(waiter, narrow, 5, CU_STREAM_WAIT_VALUE_GEQ));
  OK(D(cuStreamWaitValue64)(waiter, wide, 1ull << 40, CU_STREAM_WAIT_VALUE_EQ));
  add(device, N, 100, waiter);
  fill(device, N, 0, writer);
  OK(D(cuStreamWriteValue32)(writer, narrow, 6, 0));
  OK(cudaStreamSynchronize(writer));
  FAILS(cudaStreamQuery(waiter), cudaErrorNotReady);
  MUST(D(cuStreamWriteValue64)(writer, wide, 1ull << 40, 0));

  CUstreamBatchMemOpParams operations[2] = {};
  operations[0].waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_32, narrow, {2}, CU_STREAM_WAIT_VALUE_AND};
  operations[1].writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, batched, {77}};
  OK(D(cuStreamBatchMemOp)(waiter, 2, operations, 0));
  OK(cudaStreamSynchronize(waiter));
  HOLDS(device, N, 100 + i);
  EQ(value_at(words + 2), 77);
  FAILS(D(cuStreamWriteValue32)(writer, narrow + 1, 6, 0), CUDA_ERROR_INVALID_VALUE);
}

CASE(value_waits_and_writes_on_host_memory) {
  volatile int *flags = pinned(2, cudaHostAllocMapped);
  int *staging = pinned(N), *device = on_device(N);
  auto mapped = GET(CUdeviceptr, D(cuMemHostGetDevicePointer)(&out, (void *)flags, 0));
  cudaStream_t stream = new_stream();
  OK(D(cuStreamWaitValue32)(stream, mapped, 1, CU_STREAM_WAIT_VALUE_EQ));
  OK(cudaMemcpyAsync(device, staging, BYTES, cudaMemcpyHostToDevice, stream));
  OK(D(cuStreamWriteValue32)(stream, mapped + sizeof(int), 42, 0));
  FAILS(cudaStreamQuery(stream), cudaErrorNotReady);
  for (int i = 0; i < N; i++) staging[i] = i * 3;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  flags[0] = 1;
  TRUE(eventually([&] { return flags[1] == 42; }));
  HOLDS(device, N, i * 3);
}
