// Which calls wait for the GPU, what those waits reveal, and which calls must go ahead while a stream is held.
#include "support/gpu.h"

constexpr int N = 32;

__device__ void linger() {
  for (int naps = 0; naps < 300; naps++) __nanosleep(1000000);
}
__global__ void store_late(int *to, int value) { linger(), *to = value; }
__global__ void say_late() { linger(), printf("from the kernel\n"); }

static cudaStream_t independent_stream() { return new_stream(cudaStreamNonBlocking); }

CASE(free_reports_a_kernels_fault) {
  int *device = on_device();
  store_late<<<1, 1>>>(nullptr, 1);
  FAILS(cudaFree(device), cudaErrorIllegalAddress);
}

CASE(blocking_upload_flushes_printf) {
  std::vector<int> host(N);
  int *device = on_device(N);
  Capture output(STDOUT_FILENO);
  say_late<<<1, 1>>>();
  OK(cudaMemcpy(device, host.data(), N * sizeof(int), cudaMemcpyHostToDevice));
  SAME_TEXT(output.finish().c_str(), "from the kernel\n");
}

CASE(copy_from_managed_memory_follows_the_legacy_stream) {
  int *word = managed(), copied = 0;
  cudaStream_t blocking = new_stream();
  store_late<<<1, 1>>>(word, 2);
  OK(cudaMemcpyAsync(&copied, word, sizeof copied, cudaMemcpyDefault, blocking));
  OK(cudaStreamSynchronize(blocking));
  EQ(copied, 2);
}

CASE(upload_from_managed_memory_in_an_idle_stream_follows_the_legacy_stream) {
  int *word = managed(), *device = on_device();
  cudaStream_t blocking = new_stream();
  store_late<<<1, 1>>>(word, 2);
  OK(cudaMemcpyAsync(device, word, sizeof(int), cudaMemcpyDefault, blocking));
  EQ(value_at(device), 2);
}

CASE(wait_for_a_finished_event_in_the_legacy_stream_orders_blocking_streams) {
  int *first = on_device(), *second = on_device();
  cudaStream_t before = new_stream(), after = new_stream();
  cudaEvent_t finished = new_event();
  load_kernels();
  OK(cudaEventRecord(finished));
  OK(cudaDeviceSynchronize());
  store_late<<<1, 1, 0, before>>>(first, 3);
  OK(cudaStreamWaitEvent(0, finished));
  copy_by_kernel(second, first, 1, after);
  EQ(value_at(second), 3);
}

CASE(refused_download_does_not_end_its_streams_work) {
  int *host = pinned(N), *word = managed();
  cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
  CUarray array = (CUarray)GET(cudaArray_t, cudaMallocArray(&out, &format, N, 1));
  cudaStream_t stream = independent_stream();
  store_late<<<1, 1, 0, stream>>>(word, 2);
  FAILS(D(cuMemcpyAtoHAsync)(host, array, 64, N * sizeof(int), stream), CUDA_ERROR_INVALID_VALUE);
  OK(cudaStreamSynchronize(stream));
  EQ(*word, 2);
}

CASE(copies_of_managed_memory_do_not_wait) {
  int *first = managed(N), *second = managed(N), *host = pinned(N), pageable = 7;
  cudaStream_t stream = independent_stream();
  KernelGate gate;
  fill(first, N, 6, stream);
  gate.close(stream);
  OK(cudaMemcpyAsync(first, &pageable, sizeof pageable, cudaMemcpyDefault, stream));
  pageable = 0;
  OK(cudaMemcpyAsync(second, first, N * sizeof(int), cudaMemcpyDefault, stream));
  add(second, N, 10, stream);
  OK(cudaMemcpyAsync(host, second, N * sizeof(int), cudaMemcpyDefault, stream));
  gate.open_and_finish();
  EACH(N, host[i], i == 0 ? 17 : 16 + i);
}

// More than Outboard lets wait on a server.
CASE(large_upload_from_pinned_memory_does_not_wait) {
  constexpr size_t BYTES = 80 * MiB;
  Byte *host = pinned<Byte>(BYTES), *device = on_device<Byte>(BYTES);
  for (size_t at = 0; at < BYTES; at += MiB) host[at] = 1 + at / MiB;
  cudaStream_t stream = independent_stream();
  KernelGate gate;
  gate.close(stream);
  OK(cudaMemcpyAsync(device, host, BYTES, cudaMemcpyHostToDevice, stream));
  gate.open_and_finish();
  EACH(BYTES / MiB, value_at(device + i * MiB), 1 + i);
}

CASE(kernel_on_the_target_of_an_unfinished_download_does_not_wait) {
  int *device = on_device(N), *result = on_device(N), *host = pinned(N);
  cudaStream_t stream = independent_stream();
  KernelGate gate;
  fill(device, N, 4, stream);
  gate.close(stream);
  OK(cudaMemcpyAsync(host, device, N * sizeof(int), cudaMemcpyDeviceToHost, stream));
  copy_by_kernel(result, host, N, stream);
  gate.open_and_finish();
  HOLDS(result, N, 4 + i);
}

CASE(free_of_pool_memory_does_not_wait) {
  cudaStream_t held = independent_stream(), other = independent_stream();
  KernelGate gate;
  uint64_t keep_bytes = UINT64_MAX;
  cudaMemPool_t pool = GET(cudaMemPool_t, cudaDeviceGetDefaultMemPool(&out, 0));
  OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep_bytes));
  void *memory = GET(void *, cudaMallocAsync(&out, MiB, other));
  OK(cudaStreamSynchronize(other));
  gate.close(held);
  OK(cudaFree(memory));
  gate.open_and_finish();
}

CASE(free_does_not_wait_for_another_gpu, "all-gpus") {
  need_two_gpus();
  OK(cudaSetDevice(1));
  int *device = on_device(MiB);
  OK(cudaSetDevice(0));
  KernelGate gate;
  gate.close(independent_stream());
  OK(cudaSetDevice(1));
  OK(cudaFree(device));
  OK(cudaSetDevice(0));
  gate.open_and_finish();
}

CASE(free_waits_for_a_peer_that_has_access, "all-gpus") {
  need_two_gpus();
  if (!GET(int, cudaDeviceCanAccessPeer(&out, 0, 1))) check::skip("the GPUs have no peer access");
  OK(cudaSetDevice(1));
  int *device = on_device();
  OK(cudaSetDevice(0));
  OK(cudaDeviceEnablePeerAccess(1, 0));
  cudaStream_t stream = independent_stream();
  store_late<<<1, 1, 0, stream>>>(device, 1);
  OK(cudaFree(device));
  OK(cudaStreamQuery(stream));
}

CASE(capture_does_not_wait_for_its_stream) {
  cudaStream_t stream = independent_stream();
  int *device = on_device(N);
  cudaGraph_t graph;
  {
    Gate gate(stream);
    fill(device, N, 1, stream);
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    add(device, N, 10, stream);
    OK(cudaStreamEndCapture(stream, &graph));
  }
  OK(cudaGraphLaunch(instantiate(graph), stream));
  OK(cudaStreamSynchronize(stream));
  HOLDS(device, N, 11 + i);
}

CASE(attributes_of_a_held_stream_do_not_wait) {
  cudaStream_t held = independent_stream(), other = independent_stream();
  cudaStreamAttrValue value = {};
  value.syncPolicy = cudaSyncPolicyYield;
  Gate gate(held);
  OK(cudaStreamSetAttribute(held, cudaStreamAttributeSynchronizationPolicy, &value));
  OK(cudaStreamCopyAttributes(other, held));
  for (cudaStream_t stream : {held, other}) {
    auto found =
        GET(cudaStreamAttrValue, cudaStreamGetAttribute(stream, cudaStreamAttributeSynchronizationPolicy, &out));
    EQ(found.syncPolicy, cudaSyncPolicyYield);
  }
}

CASE(peer_copy_and_destroying_a_texture_do_not_wait) {
  CUcontext context = start_driver();
  int *from = on_device(N), *to = on_device(N);
  cudaResourceDesc resource = {cudaResourceTypeLinear};
  resource.res.linear = {from, cudaCreateChannelDesc<int>(), N * sizeof(int)};
  cudaTextureDesc sampling = {};
  auto texture = GET(cudaTextureObject_t, cudaCreateTextureObject(&out, &resource, &sampling, nullptr));
  KernelGate gate;
  fill(from, N, 2);
  gate.close(0);
  OK(D(cuMemcpyPeer)(address(to), context, address(from), context, N * sizeof(int)));
  OK(cudaDestroyTextureObject(texture));
  gate.open_and_finish();
  HOLDS(to, N, 2 + i);
}

CASE(ending_a_graph_and_its_memory_does_not_wait) {
  int *result = on_device(N), *kept;
  cudaStream_t stream = independent_stream();
  KernelGate gate;
  cudaGraph_t graph = capture([&](cudaStream_t captured) {
    OK(cudaMallocAsync(&kept, MiB, captured));
    fill(kept, N, 8, captured);
  });
  cudaGraphExec_t executable = instantiate(graph);
  gate.close(stream);
  OK(cudaGraphLaunch(executable, stream));
  OK(cudaGraphExecDestroy(executable));
  OK(cudaGraphDestroy(graph));
  copy_by_kernel(result, kept, N, stream);
  OK(cudaFreeAsync(kept, stream));
  OK(cudaDeviceGraphMemTrim(0));
  gate.open_and_finish();
  HOLDS(result, N, 8 + i);
}

// Launches a graph that sets `values` to 1, runs a host function, and then adds 1.
static cudaStream_t launch_with_host_node(int *values, cudaHostFn_t function, void *argument) {
  cudaStream_t stream = independent_stream();
  cudaGraph_t graph = capture([&](cudaStream_t stream) {
    add(values, N, 1, stream);
    OK(cudaLaunchHostFunc(stream, function, argument));
    add(values, N, 1, stream);
  });
  OK(cudaGraphLaunch(instantiate(graph), stream));
  return stream;
}

CASE(a_few_streams_are_made_while_a_host_node_waits_for_them) {
  static std::atomic<bool> are_made, has_seen_them;
  int *values = on_device(N);
  load_kernels();
  auto await_streams = [](void *) { has_seen_them = eventually([] { return are_made.load(); }); };
  cudaStream_t held = launch_with_host_node(values, await_streams, nullptr);
  for (int count = 0; count < 3; count++)
    OK(cudaGraphDestroy(capture([&](cudaStream_t in) { add(values, N, 9, in); })));
  are_made = true;
  OK(cudaStreamSynchronize(held));
  TRUE(has_seen_them);
  HOLDS(values, N, 2);
}

// NVIDIA's driver waits for the GPU in some of these calls, which the host node must not need in order to end.
CASE(many_streams_and_instances_are_made_while_host_nodes_run) {
  int *values = on_device(N), *others = on_device(N);
  load_kernels();
  for (int round = 0; round < 6; round++) {
    cudaStream_t held = launch_with_host_node(values, [](void *) { sleep_ms(20); }, nullptr);
    for (int count = 0; count < 50; count++) add(others, N, 0, independent_stream());
    instantiate(capture([&](cudaStream_t stream) { add(others, N, 1, stream); }));
    OK(cudaStreamSynchronize(held));
  }
  HOLDS(values, N, 12);
}
