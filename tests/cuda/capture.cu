// Capturing streams into graphs: what is recorded, what is read at each launch, and what breaks a capture.

#include "support/gpu.h"

constexpr int N = 64;
constexpr size_t BYTES = N * sizeof(int);

static cudaStreamCaptureStatus status_of(cudaStream_t stream) {
  return GET(cudaStreamCaptureStatus, cudaStreamIsCapturing(stream, &out));
}

static size_t node_count(cudaGraph_t graph) { return GET(size_t, cudaGraphGetNodes(graph, nullptr, &out)); }

CASE(records_without_running_and_replays) {
  int *values = on_device(N), *copy = on_device(N);
  cudaGraph_t graph = capture([&](cudaStream_t stream) {
    EQ(status_of(stream), cudaStreamCaptureStatusActive);
    add(values, N, 2, stream);
    OK(cudaMemcpyAsync(copy, values, BYTES, cudaMemcpyDeviceToDevice, stream));
    OK(cudaMemsetAsync(copy, 0, BYTES / 2, stream));
  });
  EQ(node_count(graph), 3);
  cudaGraphExec_t executable = instantiate(graph);
  OK(cudaGraphDestroy(graph));
  HOLDS(values, N, 0);
  cudaStream_t stream = new_stream();
  OK(cudaGraphUpload(executable, stream));
  for (int i = 0; i < 10; i++) OK(cudaGraphLaunch(executable, stream)), add(values, N, 100, stream);
  // Launches that are under way still finish.
  OK(cudaGraphExecDestroy(executable));
  HOLDS(values, N, 1020);
  HOLDS(copy, N, i < N / 2 ? 0 : 920);
}

CASE(host_memory_is_read_and_written_at_every_launch) {
  int *input = pinned(N), *output = pinned(N), *device = on_device(N), *mapped = pinned(N, cudaHostAllocMapped),
      *unified = managed(N);
  cudaGraphExec_t executable = instantiate(capture([&](cudaStream_t stream) {
    OK(cudaMemcpyAsync(device, input, BYTES, cudaMemcpyHostToDevice, stream));
    add(device, N, 1, stream);
    OK(cudaMemcpyAsync(output, device, BYTES, cudaMemcpyDeviceToHost, stream));
    copy_by_kernel(unified, mapped, N, stream);
  }));
  for (int round = 1; round <= 3; round++) {
    for (int i = 0; i < N; i++) input[i] = round * i, mapped[i] = round - i;
    launch_and_wait(executable);
    EACH(N, output[i], round * i + 1);
    EACH(N, unified[i], round - i);
  }
}

CASE(capturing_copies_of_pageable_memory_again_takes_no_more_memory) {
  constexpr int COUNT = MiB / sizeof(int), ROUNDS = 40;
  std::vector<int> input(COUNT), output(COUNT);
  int *device = on_device(COUNT);
  size_t before = 0;
  for (int round = 1; round <= ROUNDS; round++) {
    cudaGraph_t graph = capture([&](cudaStream_t stream) {
      OK(cudaMemcpyAsync(device, input.data(), MiB, cudaMemcpyHostToDevice, stream));
      add(device, N, 1, stream);
      OK(cudaMemcpyAsync(output.data(), device, MiB, cudaMemcpyDeviceToHost, stream));
    });
    cudaGraphExec_t executable = instantiate(graph);
    input[0] = round, input[COUNT - 1] = -round;
    launch_and_wait(executable);
    TRUE(output[0] == round + 1 && output[COUNT - 1] == -round);
    OK(cudaGraphExecDestroy(executable));
    OK(cudaGraphDestroy(graph));
    if (round == 2) before = status_bytes("VmRSS");
  }
  TRUE(status_bytes("VmRSS") < before + ROUNDS * MiB / 2);
}

CASE(copy_within_host_memory_follows_a_host_function) {
  int *first = pinned(), *second = managed(), *third = pinned();
  cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  *first = 0;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaLaunchHostFunc(stream, [](void *word) { *(int *)word += 3; }, first));
  OK(cudaMemcpyAsync(second, first, sizeof(int), cudaMemcpyDefault, stream));
  add(second, 1, 10, stream);
  OK(cudaMemcpyAsync(third, second, sizeof(int), cudaMemcpyDefault, stream));
  MUST(cudaStreamEndCapture(stream, &graph));
  cudaGraphExec_t exec = instantiate(graph);
  for (int launch = 1; launch <= 2; launch++) {
    OK(cudaGraphLaunch(exec, stream));
    OK(cudaStreamSynchronize(stream));
    EQ(*third, 3 * launch + 10);
  }
}

CASE(host_function_between_a_download_and_an_upload) {
  int *staging = pinned(N), *device = on_device(N);
  cudaGraphExec_t executable = instantiate(capture([&](cudaStream_t stream) {
    add(device, N, 1, stream);
    OK(cudaMemcpyAsync(staging, device, BYTES, cudaMemcpyDeviceToHost, stream));
    auto twice = [](void *values) {
      for (int i = 0; i < N; i++) ((int *)values)[i] *= 2;
    };
    OK(cudaLaunchHostFunc(stream, twice, staging));
    OK(cudaMemcpyAsync(device, staging, BYTES, cudaMemcpyHostToDevice, stream));
  }));
  for (int round = 0; round < 4; round++) OK(cudaGraphLaunch(executable, 0));
  HOLDS(device, N, 30);
}

CASE(fork_and_join) {
  int *left = on_device(N), *right = on_device(N), *joined = on_device(N);
  cudaStream_t side = new_stream();
  cudaEvent_t forked = new_event(), finished = new_event(), outside = new_event();
  cudaGraph_t graph = capture([&](cudaStream_t stream) {
    fill(left, N, 1, stream);
    OK(cudaEventRecord(forked, stream));
    OK(cudaStreamWaitEvent(side, forked));
    EQ(status_of(side), cudaStreamCaptureStatusActive);
    copy_by_kernel(right, left, N, side);
    fill(joined, N, -5, stream);
    OK(cudaEventRecord(finished, side));
    OK(cudaStreamWaitEvent(stream, finished));
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t *frontier;
    EQ(GET(size_t, cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &frontier, nullptr, &out)), 2);
    copy_by_kernel(joined, right, N, stream);
    OK(cudaEventRecordWithFlags(outside, stream, cudaEventRecordExternal));
  });
  EQ(status_of(side), cudaStreamCaptureStatusNone);
  EQ(node_count(graph), 5);
  EQ(GET(size_t, cudaGraphGetEdges(graph, nullptr, nullptr, nullptr, &out)), 5);
  cudaGraphExec_t executable = instantiate(graph);
  cudaStream_t stream = new_stream(cudaStreamNonBlocking);
  OK(cudaGraphLaunch(executable, stream));
  OK(cudaEventSynchronize(outside));
  HOLDS(joined, N, 1 + i);
}

// `offend` must break the capture, and leave the stream usable afterwards.
template <class F> static void expect_broken_by(F offend) {
  int *device = on_device();
  cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  add(device, 1, 1, stream);
  offend(stream);
  EQ(status_of(stream), cudaStreamCaptureStatusInvalidated);
  FAILS(cudaMemsetAsync(device, 1, 4, stream), cudaErrorStreamCaptureInvalidated);
  FAILS(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
  EQ(graph, nullptr);
  add(device, 1, 10, stream);
  EQ(value_at(device), 10);
}

CASE(what_breaks_a_capture) {
  int *device = on_device();
  void *block;
  cudaEvent_t event = new_event();
  expect_broken_by(
      [](cudaStream_t stream) { FAILS(cudaStreamSynchronize(stream), cudaErrorStreamCaptureUnsupported); });
  expect_broken_by([](cudaStream_t stream) { FAILS(cudaStreamQuery(stream), cudaErrorStreamCaptureUnsupported); });
  expect_broken_by([](cudaStream_t) { FAILS(cudaDeviceSynchronize(), cudaErrorStreamCaptureUnsupported); });
  expect_broken_by([&](cudaStream_t) { FAILS(cudaMalloc(&block, 16), cudaErrorStreamCaptureUnsupported); });
  expect_broken_by([&](cudaStream_t) { FAILS(cudaMemsetAsync(device, 0, 4, 0), cudaErrorStreamCaptureImplicit); });
  expect_broken_by([&](cudaStream_t stream) {
    OK(cudaEventRecord(event, stream));
    FAILS(cudaEventQuery(event), cudaErrorCapturedEvent);
  });
}

CASE(beginning_and_ending_wrongly) {
  int *device = on_device();
  cudaStream_t stream = new_stream(), side = new_stream();
  cudaEvent_t event = new_event();
  cudaGraph_t graph;
  FAILS(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal), cudaErrorStreamCaptureUnsupported);
  FAILS(cudaStreamEndCapture(stream, &graph), cudaErrorIllegalState);
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  FAILS(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaErrorIllegalState);
  OK(cudaEventRecord(event, stream));
  OK(cudaStreamWaitEvent(side, event));
  add(device, 1, 1, side);
  FAILS(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureUnjoined);
  EQ(status_of(stream), cudaStreamCaptureStatusNone);
  EQ(status_of(side), cudaStreamCaptureStatusNone);
  EQ(value_at(device), 0);
}

CASE(modes_and_other_threads) {
  int *device = on_device(N), *beside = on_device(N);
  cudaStream_t stream = new_stream(cudaStreamNonBlocking), other = new_stream(cudaStreamNonBlocking);
  auto allocate = [] { OK(cudaFree(GET(void *, cudaMalloc(&out, 64 * MiB)))); };
  auto finish = [&] {
    add(device, N, 1, stream);
    launch_and_wait(instantiate(GET(cudaGraph_t, cudaStreamEndCapture(stream, &out))));
  };
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  GET(void *, cudaMalloc(&out, 64 * MiB));
  finish();

  // PyTorch's allocator does this during a capture.
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  OK(cudaThreadExchangeStreamCaptureMode(&mode));
  EQ(mode, cudaStreamCaptureModeGlobal);
  GET(void *, cudaMalloc(&out, 64 * MiB));
  OK(cudaThreadExchangeStreamCaptureMode(&mode));
  finish();

  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  on_another_thread([&] {
    allocate();
    fill(beside, N, 4, other);
    OK(cudaStreamSynchronize(other));
  });
  finish();
  HOLDS(device, N, 3);
  HOLDS(beside, N, 4 + i);
}

CASE(into_an_existing_graph) {
  int *values = on_device(N);
  cudaGraph_t graph = capture([&](cudaStream_t stream) { fill(values, N, 1, stream); });
  size_t count = 1;
  auto first = GET(cudaGraphNode_t, cudaGraphGetNodes(graph, &out, &count));
  cudaStream_t stream = new_stream();
  MUST(cudaStreamBeginCaptureToGraph(stream, graph, &first, nullptr, 1, cudaStreamCaptureModeGlobal));
  add(values, N, 10, stream);
  // A node that the program adds by itself becomes part of the capture.
  cudaStreamCaptureStatus status;
  const cudaGraphNode_t *frontier;
  MUST(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &frontier, nullptr, &count));
  cudaMemsetParams clear = {values, 0, 0, 4, N / 2, 1};
  auto cleared = GET(cudaGraphNode_t, cudaGraphAddMemsetNode(&out, graph, frontier, count, &clear));
  OK(cudaStreamUpdateCaptureDependencies(stream, &cleared, nullptr, 1, cudaStreamSetCaptureDependencies));
  add(values, N, 100, stream);
  EQ(GET(cudaGraph_t, cudaStreamEndCapture(stream, &out)), graph);
  launch_and_wait(instantiate(graph));
  HOLDS(values, N, i < N / 2 ? 100 : 111 + i);
}

CASE(allocations_inside_a_capture) {
  int *result = on_device(N);
  cudaGraphExec_t executable = instantiate(capture([&](cudaStream_t stream) {
    int *scratch;
    MUST(cudaMallocAsync(&scratch, 4 * MiB, stream));
    copy_by_kernel(scratch, result, N, stream);
    add(scratch, N, 3, stream);
    copy_by_kernel(result, scratch, N, stream);
    OK(cudaFreeAsync(scratch, stream));
  }));
  for (int round = 0; round < 3; round++) launch_and_wait(executable);
  HOLDS(result, N, 9);
}
