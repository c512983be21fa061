// Graphs built node by node: each kind of node, queries, updates, user objects, memory nodes and conditions.

#include "support/gpu.h"

constexpr int N = 32;
constexpr size_t BYTES = N * sizeof(int);

// Builds a graph in which each node follows the one before.
struct Chain {
  cudaGraph_t graph = GET(cudaGraph_t, cudaGraphCreate(&out, 0));
  cudaGraphNode_t last = nullptr;

  template <class F, class... Arguments> cudaGraphNode_t then(F add_node, Arguments... arguments) {
    cudaGraphNode_t node;
    MUST(add_node(&node, graph, last ? &last : nullptr, last ? 1 : 0, arguments...));
    return last = node;
  }
  cudaGraphNode_t then_node(cudaGraphNodeParams &parameters) {
    cudaGraphNode_t node;
    MUST(cudaGraphAddNode(&node, graph, last ? &last : nullptr, nullptr, last ? 1 : 0, &parameters));
    return last = node;
  }
  cudaGraphNode_t then_add(int *values, int step);
  cudaGraphNode_t then_copy(void *to, const void *from) {
    return then([](auto... arguments) { return cudaGraphAddMemcpyNode1D(arguments...); }, to, from, BYTES,
                cudaMemcpyDefault);
  }
};

// The parameters of a node that runs add_kernel.
struct Add {
  int *values, step, count = N;
  void *pointers[3] = {&values, &count, &step};
  cudaKernelNodeParams parameters = {(void *)add_kernel, 1, N, 0, pointers};
  const cudaKernelNodeParams *get() const { return &parameters; }
};

cudaGraphNode_t Chain::then_add(int *values, int step) { return then(cudaGraphAddKernelNode, Add{values, step}.get()); }

static cudaGraphNodeType type_of(cudaGraphNode_t node) {
  return GET(cudaGraphNodeType, cudaGraphNodeGetType(node, &out));
}

static void count_call(void *counter) { ++*(std::atomic<int> *)counter; }

CASE(kernel_memset_copy_and_host_nodes) {
  int *device = on_device(N), *input = pinned(N), output[N] = {};
  std::atomic<int> calls(0);
  cudaMemsetParams sevens = {device, 0, 7, 4, N / 2, 1};
  cudaHostNodeParams host = {count_call, &calls};
  Chain chain;
  cudaGraphNode_t up = chain.then_copy(device, input), set = chain.then(cudaGraphAddMemsetNode, &sevens);
  cudaGraphNode_t kernel = chain.then_add(device, 5), empty = chain.then(cudaGraphAddEmptyNode);
  cudaGraphNode_t down = chain.then_copy(output, device), call = chain.then(cudaGraphAddHostNode, &host);
  cudaGraphExec_t executable = instantiate(chain.graph);
  for (int round = 1; round <= 2; round++) {
    for (int i = 0; i < N; i++) input[i] = round * i;
    launch_and_wait(executable);
    EACH(N, output[i], i < N / 2 ? 12 : round * i + 5);
    EQ(calls.load(), round);
  }

  // Nodes give back what the program gave them.
  EQ(type_of(up), cudaGraphNodeTypeMemcpy);
  EQ(type_of(set), cudaGraphNodeTypeMemset);
  EQ(type_of(kernel), cudaGraphNodeTypeKernel);
  EQ(type_of(empty), cudaGraphNodeTypeEmpty);
  EQ(type_of(call), cudaGraphNodeTypeHost);
  EQ(GET(size_t, cudaGraphGetNodes(chain.graph, nullptr, &out)), 6);
  EQ(GET(cudaMemcpy3DParms, cudaGraphMemcpyNodeGetParams(up, &out)).srcPtr.ptr, input);
  EQ(GET(cudaMemcpy3DParms, cudaGraphMemcpyNodeGetParams(down, &out)).dstPtr.ptr, &output[0]);
  EQ(GET(cudaMemsetParams, cudaGraphMemsetNodeGetParams(set, &out)).value, 7);
  host = GET(cudaHostNodeParams, cudaGraphHostNodeGetParams(call, &out));
  TRUE(host.fn == count_call && host.userData == &calls);
  auto launch = GET(cudaKernelNodeParams, cudaGraphKernelNodeGetParams(kernel, &out));
  TRUE(launch.func == (void *)add_kernel && launch.blockDim.x == N);
  TRUE(launch.kernelParams && *(int **)launch.kernelParams[0] == device && *(int *)launch.kernelParams[2] == 5);
  FAILS(cudaGraphHostNodeGetParams(kernel, &host), cudaErrorInvalidValue);
}

CASE(child_event_and_value_nodes) {
  int *values = on_device(N), *copy = on_device(N), *word = on_device();
  cudaStream_t producer = new_stream(cudaStreamNonBlocking), stream = new_stream(cudaStreamNonBlocking);
  cudaEvent_t filled = new_event(), finished = new_event();
  Chain inner, outer;
  inner.then_add(values, 10);
  cudaGraphNode_t wait = outer.then(cudaGraphAddEventWaitNode, filled),
                  child = outer.then(cudaGraphAddChildGraphNode, inner.graph);
  // The child is a copy, so this changes nothing.
  inner.then_add(values, 5000);
  CUstreamBatchMemOpParams write = {};
  write.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, address(word), {99}};
  CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {GET(CUcontext, D(cuCtxGetCurrent)(&out)), 1, &write, 0};
  outer.then(D(cuGraphAddBatchMemOpNode), &batch);
  cudaGraphNode_t record = outer.then(cudaGraphAddEventRecordNode, finished);
  EQ(GET(cudaEvent_t, cudaGraphEventWaitNodeGetEvent(wait, &out)), filled);
  EQ(GET(cudaEvent_t, cudaGraphEventRecordNodeGetEvent(record, &out)), finished);
  EQ(GET(size_t, cudaGraphGetNodes(GET(cudaGraph_t, cudaGraphChildGraphNodeGetGraph(child, &out)), nullptr, &out)), 1);
  cudaGraphExec_t executable = instantiate(outer.graph);
  OK(cudaGraphUpload(executable, stream));

  Gate gate(producer);
  fill(values, N, 1, producer);
  OK(cudaEventRecord(filled, producer));
  OK(cudaGraphLaunch(executable, stream));
  OK(cudaStreamWaitEvent(0, finished));
  copy_by_kernel(copy, values, N);
  FAILS(cudaEventQuery(finished), cudaErrorNotReady);
  gate.open();
  HOLDS(copy, N, 11 + i);
  EQ(value_at(word), 99);
}

CASE(edges_clones_and_removal) {
  int *values = on_device(N);
  Chain chain;
  cudaGraphNode_t a = chain.then_add(values, 1), b = chain.then_add(values, 10), c = chain.then_add(values, 100),
                  found[4] = {a, a, a, a};
  size_t count = 4;
  OK(cudaGraphGetRootNodes(chain.graph, found, &count));
  TRUE(count == 1 && found[0] == a && found[1] == nullptr);
  EQ(GET(cudaGraphNode_t, cudaGraphNodeGetDependencies(c, &out, nullptr, &count)), b);
  EQ(GET(cudaGraphNode_t, cudaGraphNodeGetDependentNodes(a, &out, nullptr, &count)), b);
  FAILS(cudaGraphAddDependencies(chain.graph, &a, &b, nullptr, 1), cudaErrorInvalidValue);
  FAILS(cudaGraphRemoveDependencies(chain.graph, &a, &c, nullptr, 1), cudaErrorInvalidValue);

  auto clone = GET(cudaGraph_t, cudaGraphClone(&out, chain.graph));
  OK(cudaGraphKernelNodeSetParams(GET(cudaGraphNode_t, cudaGraphNodeFindInClone(&out, c, clone)),
                                  Add{values, 1000}.get()));
  OK(cudaGraphDestroyNode(b));
  EQ(GET(size_t, cudaGraphGetEdges(chain.graph, nullptr, nullptr, nullptr, &out)), 0);
  OK(cudaGraphAddDependencies(chain.graph, &a, &c, nullptr, 1));
  launch_and_wait(instantiate(chain.graph));
  HOLDS(values, N, 101);
  launch_and_wait(instantiate(clone));
  HOLDS(values, N, 1112);

  cudaGraphExec_t executable;
  OK(cudaGraphAddDependencies(chain.graph, &c, &a, nullptr, 1));
  FAILS(cudaGraphInstantiate(&executable, chain.graph), cudaErrorInvalidValue);
  launch_and_wait(instantiate(Chain().graph));

  // The file is written where the program runs.
  int file = scratch_file();
  char text[8] = "";
  OK(cudaGraphDebugDotPrint(clone, ("/proc/self/fd/" + std::to_string(file)).c_str(), 0));
  EQ(pread(file, text, 7, 0), 7);
  SAME_TEXT(text, "digraph");
}

CASE(a_copy_of_pageable_memory_is_still_one_in_a_clone) {
  int *device = on_device(N), first[N] = {}, second[N] = {};
  Chain chain;
  chain.then_add(device, 4);
  cudaGraphNode_t down = chain.then_copy(first, device);
  auto clone = GET(cudaGraph_t, cudaGraphClone(&out, chain.graph));
  auto twin = GET(cudaGraphNode_t, cudaGraphNodeFindInClone(&out, down, clone));
  EQ(type_of(twin), cudaGraphNodeTypeMemcpy);
  EQ(GET(cudaMemcpy3DParms, cudaGraphMemcpyNodeGetParams(twin, &out)).dstPtr.ptr, &first[0]);
  OK(cudaGraphMemcpyNodeSetParams1D(twin, second, device, BYTES, cudaMemcpyDefault));
  launch_and_wait(instantiate(clone));
  EACH(N, first[i], 0);
  EACH(N, second[i], 4);
  launch_and_wait(instantiate(chain.graph));
  EACH(N, first[i], 8);
}

CASE(updating_single_nodes) {
  int *device = on_device(N), *first = pinned(N), *second = pinned(N);
  std::atomic<int> early(0), late(0);
  cudaMemsetParams set = {device, 0, 1, 4, N, 1};
  cudaHostNodeParams host = {count_call, &early};
  Chain chain;
  cudaGraphNode_t memset = chain.then(cudaGraphAddMemsetNode, &set), kernel = chain.then_add(device, 10);
  cudaGraphNode_t copy = chain.then_copy(first, device), call = chain.then(cudaGraphAddHostNode, &host);
  cudaGraphExec_t executable = instantiate(chain.graph);
  // This launch keeps the old values, though it may not have started yet.
  OK(cudaGraphLaunch(executable, 0));
  set.value = 2, host.userData = &late;
  OK(cudaGraphExecMemsetNodeSetParams(executable, memset, &set));
  OK(cudaGraphExecKernelNodeSetParams(executable, kernel, Add{device, 20}.get()));
  OK(cudaGraphExecMemcpyNodeSetParams1D(executable, copy, second, device, BYTES, cudaMemcpyDefault));
  OK(cudaGraphExecHostNodeSetParams(executable, call, &host));
  launch_and_wait(executable);
  EACH(N, first[i], 11);
  EACH(N, second[i], 22);
  TRUE(early == 1 && late == 1);

  OK(cudaGraphNodeSetEnabled(executable, kernel, 0));
  EQ(GET(unsigned, cudaGraphNodeGetEnabled(executable, kernel, &out)), 0);
  launch_and_wait(executable);
  EACH(N, second[i], 2);
  // The graph itself is as it was.
  launch_and_wait(instantiate(chain.graph));
  HOLDS(device, N, 11);
}

CASE(updating_a_whole_graph) {
  int *device = on_device(N), *first = pinned(N), *second = pinned(N);
  auto build = [&](int step, int *host, int kernels) {
    Chain chain;
    for (int i = 0; i < kernels; i++) chain.then_add(device, step);
    chain.then_copy(host, device);
    return chain.graph;
  };
  cudaGraphExec_t executable = instantiate(build(1, first, 1));
  launch_and_wait(executable);
  cudaGraphExecUpdateResultInfo info;
  OK(cudaGraphExecUpdate(executable, build(10, second, 1), &info));
  EQ(info.result, cudaGraphExecUpdateSuccess);
  FAILS(cudaGraphExecUpdate(executable, build(100, first, 2), &info), cudaErrorGraphExecUpdateFailure);
  EQ(info.result, cudaGraphExecUpdateErrorTopologyChanged);
  launch_and_wait(executable);
  EACH(N, first[i], 1);
  EACH(N, second[i], 11);
}

CASE(user_object_lives_as_long_as_its_graphs) {
  static std::atomic<int> destroyed;
  int *device = on_device(N);
  Chain chain;
  chain.then_add(device, 1);
  cudaUserObject_t object;
  MUST(cudaUserObjectCreate(&object, &destroyed, count_call, 1, cudaUserObjectNoDestructorSync));
  OK(cudaGraphRetainUserObject(chain.graph, object, 1, cudaGraphUserObjectMove));
  cudaGraphExec_t executable = instantiate(chain.graph);
  OK(cudaGraphDestroy(chain.graph));
  launch_and_wait(executable);
  sleep_ms(30);
  EQ(destroyed.load(), 0);
  OK(cudaGraphExecDestroy(executable));
  TRUE(eventually([] { return cudaDeviceSynchronize(), destroyed == 1; }));

  MUST(cudaUserObjectCreate(&object, &destroyed, count_call, 1, cudaUserObjectNoDestructorSync));
  OK(cudaUserObjectRetain(object, 2));
  OK(cudaUserObjectRelease(object, 3));
  TRUE(eventually([] { return destroyed == 2; }));
  HOLDS(device, N, 1);
}

CASE(memory_nodes) {
  int *result = on_device(N);
  fill(result, N, 1);
  auto allocating = [&](Chain &chain) {
    cudaMemAllocNodeParams allocation = {};
    allocation.poolProps = {cudaMemAllocationTypePinned, cudaMemHandleTypeNone, {cudaMemLocationTypeDevice, 0}};
    allocation.bytesize = 8 * MiB;
    cudaGraphNode_t node = chain.then(cudaGraphAddMemAllocNode, &allocation);
    EQ(GET(cudaMemAllocNodeParams, cudaGraphMemAllocNodeGetParams(node, &out)).dptr, allocation.dptr);
    chain.then_copy(allocation.dptr, result);
    chain.then_add((int *)allocation.dptr, 10);
    return (int *)allocation.dptr;
  };
  Chain closed, open;
  int *scratch = allocating(closed);
  closed.then_copy(result, scratch);
  closed.then(cudaGraphAddMemFreeNode, scratch);
  cudaGraphExec_t executable = instantiate(closed.graph);
  for (int round = 0; round < 2; round++) launch_and_wait(executable);
  HOLDS(result, N, 21 + i);

  // This allocation outlives its launch, and must be freed before the next.
  int *kept = allocating(open);
  cudaGraphExec_t leaking = instantiate(open.graph);
  launch_and_wait(leaking);
  HOLDS(kept, N, 31 + i);
  auto reserved = [] {
    return GET(size_t, cudaDeviceGetGraphMemAttribute(0, cudaGraphMemAttrReservedMemCurrent, &out));
  };
  TRUE(reserved() >= 8 * MiB);
  FAILS(cudaGraphLaunch(leaking, 0), cudaErrorInvalidValue);
  OK(cudaFreeAsync(kept, 0));
  launch_and_wait(leaking);
  OK(cudaFree(kept));
  OK(cudaGraphExecDestroy(leaking));
  OK(cudaGraphExecDestroy(executable));
  OK(cudaDeviceSynchronize());
  OK(cudaDeviceGraphMemTrim(0));
  EQ(reserved(), 0);
}

__global__ void go_on_below(cudaGraphConditionalHandle condition, const int *value, int bound) {
  cudaGraphSetConditional(condition, *value < bound);
}

CASE(conditional_nodes) {
  int *values = on_device(N);
  Chain chain;
  auto conditional = [&](cudaGraphConditionalHandle condition, cudaGraphConditionalNodeType type, unsigned bodies) {
    cudaGraphNodeParams node = {cudaGraphNodeTypeConditional};
    node.conditional = {condition, type, bodies};
    chain.then_node(node);
    return node.conditional.phGraph_out;
  };
  auto then_test = [&](Chain &chain, cudaGraphConditionalHandle condition, int bound) {
    void *pointers[] = {&condition, &values, &bound};
    cudaKernelNodeParams test = {(void *)go_on_below, 1, 1, 0, pointers};
    chain.then(cudaGraphAddKernelNode, &test);
  };
  cudaGraphConditionalHandle again, small;
  MUST(cudaGraphConditionalHandleCreate(&again, chain.graph, 1, cudaGraphCondAssignDefault));
  MUST(cudaGraphConditionalHandleCreate(&small, chain.graph));
  // do values += 3 while (values < 10); then values += values < 100 ? 1000 : -500.
  Chain loop{conditional(again, cudaGraphCondTypeWhile, 1)[0]};
  loop.then_add(values, 3);
  then_test(loop, again, 10);
  then_test(chain, small, 100);
  cudaGraph_t *branches = conditional(small, cudaGraphCondTypeIf, 2);
  Chain{branches[0]}.then_add(values, 1000);
  Chain{branches[1]}.then_add(values, -500);
  cudaGraphExec_t executable = instantiate(chain.graph);
  launch_and_wait(executable);
  HOLDS(values, N, 1012);
  launch_and_wait(executable);
  HOLDS(values, N, 515);
}
