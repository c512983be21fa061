// Clients in odd surroundings and under pressure. tests/rig/stress.py gives them servers with small limits.
#include <signal.h>
#include <sys/resource.h>

#include <list>
#include <thread>

#include "support/gpu.h"

constexpr int N = 32;

static void check_that_the_context_works() {
  int *device = on_device(N), *host = pinned(N);
  fill(host, N, 7);
  copy_by_kernel(device, host, N);
  HOLDS(device, N, 7 + i);
}

static void announce_and_await(int signal) {
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, signal);
  sigprocmask(SIG_BLOCK, &awaited, nullptr);
  printf("%d holding\n", getpid());
  fflush(stdout);
  sigwait(&awaited, &signal);
}

// As batch systems set it. The GPU's memory may be larger than the limit.
CASE(limit_on_address_space, "outboard") {
  rlimit limit = {2048 * MiB, 2048 * MiB};
  EQ(setrlimit(RLIMIT_AS, &limit), 0);
  GET(void *, cudaMalloc(&out, 2048 * MiB));
  OK(cudaFreeHost(pinned(MiB)));
  check_that_the_context_works();
}

CASE(closed_standard_descriptors, "outboard") {
  for (int descriptor : {0, 1, 2}) close(descriptor);
  int *device = on_device(N);
  for (int step = 0; step < 5; step++) {
    for (int descriptor : {0, 1, 2}) EQ(write(descriptor, "step done\n", 10), -1);
    fill(device, N, step);
    HOLDS(device, N, step + i);
  }
}

static long wakeups() {
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_nvcsw;
}

CASE(a_wait_wakes_no_other_waiting_thread, "outboard") {
  constexpr int THREADS = 200, WAITS = 100;
  int *device = on_device(N);
  cudaStream_t held = new_stream(cudaStreamNonBlocking), own = new_stream(cudaStreamNonBlocking);
  Gate gate(held);
  std::list<std::thread> threads;
  std::atomic<int> started{0};
  while (threads.size() < THREADS) threads.emplace_back([&] { started++, OK(cudaStreamSynchronize(held)); });
  TRUE(eventually([&] { return started == THREADS; }));
  long before = wakeups();
  for (int wait = 0; wait < WAITS; wait++) {
    add(device, N, 1, own);
    OK(cudaStreamSynchronize(own));
  }
  TRUE(wakeups() - before < THREADS * WAITS / 4);
  gate.open();
  for (std::thread &thread : threads) thread.join();
  HOLDS(device, N, WAITS);
}

// Uploads 448 MiB in streams that stand still at first.
HELPER(upload_in_many_streams) {
  constexpr int STREAMS = 32, COPIES = 14;
  Byte *device = on_device<Byte>(STREAMS * MiB);
  int *flag = on_device();
  std::vector<Byte> host = pattern(MiB);
  cudaStream_t opener = new_stream(cudaStreamNonBlocking);
  announce_and_await(SIGUSR1);
  Thread open([&] {
    sleep_ms(1000);
    OK(cudaSetDevice(0));
    OK(D(cuStreamWriteValue32)(opener, address(flag), 1, 0));
  });
  for (int index = 0; index < STREAMS; index++) {
    cudaStream_t stream = new_stream(cudaStreamNonBlocking);
    OK(D(cuStreamWaitValue32)(stream, address(flag), 1, CU_STREAM_WAIT_VALUE_EQ));
    for (int copy = 0; copy < COPIES; copy++)
      OK(cudaMemcpyAsync(device + index * MiB, host.data(), MiB, cudaMemcpyHostToDevice, stream));
  }
  OK(cudaDeviceSynchronize());
  SAME_BYTES(download(device + (STREAMS - 1) * MiB, MiB).data(), host.data(), MiB);
  announce_and_await(SIGUSR1);
}

// Each graph, and each update of one instance, copies 2 MiB from a new address.
HELPER(graphs_with_pageable_copies) {
  constexpr size_t BYTES = 2 * MiB;
  std::vector<Byte> host = pattern(BYTES + 100);
  Byte *device = on_device<Byte>(BYTES);
  cudaGraph_t lasting = GET(cudaGraph_t, cudaGraphCreate(&out, 0));
  auto node = GET(cudaGraphNode_t, cudaGraphAddMemcpyNode1D(&out, lasting, nullptr, 0, device, &host[99], BYTES,
                                                            cudaMemcpyHostToDevice));
  cudaGraphExec_t updated = instantiate(lasting);
  for (int step = 0; step < 40; step += 2) {
    cudaGraph_t graph = capture(
        [&](cudaStream_t stream) { OK(cudaMemcpyAsync(device, &host[step], BYTES, cudaMemcpyHostToDevice, stream)); });
    cudaGraph_t clone = GET(cudaGraph_t, cudaGraphClone(&out, graph));
    OK(cudaGraphDestroy(graph));
    OK(cudaDeviceSynchronize());
    cudaGraphExec_t executable = instantiate(clone);
    OK(cudaGraphDestroy(clone));
    OK(cudaGraphLaunch(executable, 0));
    OK(cudaGraphExecDestroy(executable));
    EQ(value_at(device + BYTES - 1), host[step + BYTES - 1]);
    OK(cudaGraphExecMemcpyNodeSetParams1D(updated, node, device, &host[step + 1], BYTES, cudaMemcpyHostToDevice));
    launch_and_wait(updated);
    EQ(value_at(device + BYTES - 1), host[step + BYTES]);
  }
}

HELPER(outlive_the_limit_on_handles) {
  std::vector<cudaEvent_t> events;
  cudaEvent_t event;
  cudaError_t status;
  while ((status = cudaEventCreate(&event)) == cudaSuccess && events.size() < 10000) events.push_back(event);
  FAILS(status, cudaErrorMemoryAllocation);
  for (cudaEvent_t made : events) OK(cudaEventDestroy(made));
  check_that_the_context_works();
}

// Across a network, pinned memory takes the server's only once a kernel is to use it.
HELPER(outlive_the_limit_on_host_memory) {
  int *large = nullptr;
  cudaError_t status = cudaMallocHost(&large, 128 * MiB);
  if (status == cudaSuccess) {
    fill_kernel<<<1, N>>>(large, N, 0);
    status = cudaGetLastError();
  }
  FAILS(status, cudaErrorMemoryAllocation);
  check_that_the_context_works();
}

// Takes most of the card, and is stopped while its graph waits for pageable memory.
HELPER(stop_inside_a_graph) {
  int *large = on_device(atoi(check::argument(0)) * MiB / sizeof(int));
  std::vector<int> host(N, 5);
  cudaGraphExec_t graph = instantiate(capture([&](cudaStream_t stream) {
    OK(cudaLaunchHostFunc(stream, [](void *) { printf("%d holding\n", getpid()), fflush(stdout), raise(SIGSTOP); }, 0));
    OK(cudaMemcpyAsync(large, host.data(), N * sizeof(int), cudaMemcpyHostToDevice, stream));
    add(large, 2 * N, 1, stream);
  }));
  fill(large, 2 * N, 0);
  OK(cudaGraphLaunch(graph, new_stream()));
  HOLDS(large, 2 * N, i < N ? 6 : i + 1);
}

HELPER(use_memory) {
  int *large = on_device(atoi(check::argument(0)) * MiB / sizeof(int));
  fill(large, N, 3);
  HOLDS(large, N, 3 + i);
}
