// Graphs that kernels launch or update.

#include "support/gpu.h"

constexpr int N = 32;

// The digits of `*log` tell the order of the kernels.
__global__ void append(int *log, int digit) { *log = *log * 10 + digit; }

__global__ void launch(cudaGraphExec_t graph, bool tail) {
  cudaGraphLaunch(graph, tail ? cudaStreamGraphTailLaunch : cudaStreamGraphFireAndForget);
}

__global__ void again_until(int *count, int most) {
  if (++*count < most) cudaGraphLaunch(cudaGetCurrentGraphExec(), cudaStreamGraphTailLaunch);
}

template <class F> cudaGraphExec_t for_kernels(F body) {
  cudaGraphExec_t graph = instantiate(capture(body), cudaGraphInstantiateFlagDeviceLaunch);
  OK(cudaGraphUpload(graph, 0));
  OK(cudaDeviceSynchronize());
  return graph;
}

CASE(fire_and_forget_and_tail_launches) {
  int *log = on_device(), *values = on_device(N);
  load_kernels();
  auto beside = for_kernels([&](cudaStream_t stream) { add(values, N, 7, stream); });
  auto last = for_kernels([&](cudaStream_t stream) { append<<<1, 1, 0, stream>>>(log, 2); });
  auto parent = for_kernels([&](cudaStream_t stream) {
    launch<<<1, 1, 0, stream>>>(last, true);
    launch<<<1, 1, 0, stream>>>(beside, false);
    append<<<1, 1, 0, stream>>>(log, 1);
  });
  launch_and_wait(parent);
  await_move();
  launch_and_wait(parent);
  EQ(value_at(log), 1212);
  HOLDS(values, N, 14);
  // The same handle serves the host.
  launch_and_wait(beside);
  HOLDS(values, N, 21);
  EQ(GET(unsigned long long, cudaGraphExecGetFlags(last, &out)), cudaGraphInstantiateFlagDeviceLaunch);
  for (cudaGraphExec_t graph : {parent, last, beside}) OK(cudaGraphExecDestroy(graph));
}

CASE(graph_launches_itself) {
  int *count = on_device();
  launch_and_wait(for_kernels([&](cudaStream_t stream) { again_until<<<1, 1, 0, stream>>>(count, 9); }));
  EQ(value_at(count), 9);
}

__global__ void number(int *out, int first) { out[blockIdx.x] = first + blockIdx.x; }

__global__ void change(const cudaGraphDeviceNode_t *nodes) {
  cudaGraphKernelNodeSetParam(nodes[0], 8, 50);
  cudaGraphKernelNodeSetGridDim(nodes[0], dim3(N));
  cudaGraphKernelNodeSetEnabled(nodes[1], false);
}

CASE(kernel_updates_later_nodes) {
  int *values = on_device(N), *log = on_device();
  auto *nodes = on_device<cudaGraphDeviceNode_t>(2);
  cudaLaunchAttribute first = {cudaLaunchAttributeDeviceUpdatableKernelNode};
  first.val.deviceUpdatableKernelNode.deviceUpdatable = 1;
  cudaLaunchAttribute second = first;
  cudaGraph_t graph = capture([&](cudaStream_t stream) {
    change<<<1, 1, 0, stream>>>(nodes);
    cudaLaunchConfig_t config = {1, 1, 0, stream, &first, 1};
    OK(cudaLaunchKernelEx(&config, number, values, 1));
    append<<<1, 1, 0, stream>>>(log, 1);
  });
  cudaGraphNode_t all[3];
  size_t count = 3;
  MUST(cudaGraphGetNodes(graph, all, &count));
  OK(cudaGraphKernelNodeSetAttribute(all[2], second.id, &second.val));
  OK(cudaGraphKernelNodeGetAttribute(all[2], second.id, &second.val));
  cudaGraphDeviceNode_t handles[] = {first.val.deviceUpdatableKernelNode.devNode,
                                     second.val.deviceUpdatableKernelNode.devNode};
  TRUE(handles[0] && handles[1] && handles[0] != handles[1]);
  OK(cudaMemcpy(nodes, handles, sizeof handles, cudaMemcpyHostToDevice));
  cudaGraphExec_t instance = instantiate(graph);
  OK(cudaGraphUpload(instance, 0));
  await_move();
  launch_and_wait(instance);
  HOLDS(values, N, 50 + i);
  EQ(value_at(log), 0);
}
