// Small calls of recent releases. Those that are newer than the tests' header are declared here.

#include "support/gpu.h"

constexpr int N = 32;

template <class... A> CUresult call_from(int version, const char *name, A... arguments) {
  if (GET(int, D(cuDriverGetVersion)(&out)) < version) check::skip("the driver is older than the call");
  return ((CUresult (*)(A...))driver_symbol(name))(arguments...);
}

struct Group {
  unsigned count, together, preferred, flags, reserved[12];
};

CASE(multiprocessors_in_unequal_groups) {
  start_driver();
  CUdevResource whole, parts[2], rest;
  MUST(D(cuDeviceGetDevResource)(0, &whole, CU_DEV_RESOURCE_TYPE_SM));
  Group groups[2] = {{8, 2}, {4, 2}};
  MUST(call_from(13010, "cuDevSmResourceSplit", parts, 2, &whole, &rest, 0, groups));
  TRUE(parts[0].sm.smCount == 8 && parts[1].sm.smCount == 4 && rest.sm.smCount == whole.sm.smCount - 12);
  auto set = GET(CUdevResourceDesc, D(cuDevResourceGenerateDesc)(&out, parts, 1));
  auto green = GET(CUgreenCtx, D(cuGreenCtxCreate)(&out, set, 0, CU_GREEN_CTX_DEFAULT_STREAM));
  auto stream = GET(CUstream, D(cuGreenCtxStreamCreate)(&out, green, CU_STREAM_NON_BLOCKING, 0));
  EQ(GET(CUdevResource, call_from(13010, "cuStreamGetDevResource", stream, &out, CU_DEV_RESOURCE_TYPE_SM)).sm.smCount,
     8);
  Group all = {};
  OK(call_from(13010, "cuDevSmResourceSplit", nullptr, 1, &whole, nullptr, 0, &all));
  TRUE(all.count >= 8 && all.count <= whole.sm.smCount);
}

CASE(parameters_of_any_node) {
  int *values = on_device(N);
  cudaGraph_t graph = capture([&](cudaStream_t stream) {
    OK(cudaMemsetAsync(values, 1, N * 4, stream));
    add_kernel<<<2, 16, 0, stream>>>(values, N, 9);
    OK(cudaMemcpyAsync(values, values + 8, 12, cudaMemcpyDefault, stream));
  });
  cudaGraphNode_t nodes[3];
  size_t count = 3;
  MUST(cudaGraphGetNodes(graph, nodes, &count));
  CUgraphNodeParams found[3] = {};
  for (int i = 0; i < 3; i++) MUST(call_from(13020, "cuGraphNodeGetParams", nodes[i], found + i));
  TRUE(found[0].type == CU_GRAPH_NODE_TYPE_MEMSET && found[0].memset.dst == address(values));
  TRUE(found[1].type == CU_GRAPH_NODE_TYPE_KERNEL && found[1].kernel.gridDimX == 2);
  EQ(*(int *)found[1].kernel.kernelParams[2], 9);
  TRUE(found[2].type == CU_GRAPH_NODE_TYPE_MEMCPY && found[2].memcpy.copyParams.WidthInBytes == 12);
}

CASE(child_graph_is_moved_into_its_parent) {
  int *values = on_device(N);
  cudaGraph_t parent = GET(cudaGraph_t, cudaGraphCreate(&out, 0)),
              child = capture([&](cudaStream_t stream) {
                int *scratch = GET(int *, cudaMallocAsync(&out, MiB, stream));
                fill(scratch, N, 4, stream);
                copy_by_kernel(values, scratch, N, stream);
                OK(cudaFreeAsync(scratch, stream));
              });
  CUgraphNodeParams moved = {CU_GRAPH_NODE_TYPE_GRAPH};
  moved.graph = {child, CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE};
  auto node = GET(CUgraphNode, D(cuGraphAddNode)(&out, parent, nullptr, nullptr, 0, &moved));
  EQ(GET(CUgraph, D(cuGraphChildGraphNodeGetGraph)(node, &out)), child);
  cudaGraphExec_t instance = instantiate(parent);
  OK(cudaGraphDestroy(parent));
  launch_and_wait(instance);
  HOLDS(values, N, 4 + i);
}

CASE(class_of_a_tensor_map) {
  start_driver();
  alignas(128) CUtensorMap map;
  cuuint64_t size = 1024, stride = 0;
  cuuint32_t tile = 32, step = 1;
  MUST(D(cuTensorMapEncodeTiled)(&map, CU_TENSOR_MAP_DATA_TYPE_INT32, 1, on_device(size), &size, &stride, &tile, &step,
                                 {}, {}, {}, {}));
  constexpr int SMALL = 1;
  EQ(GET(int, call_from(13050, "cuTensorMapSetAllocationClass", &map, SMALL, &out)), SMALL);
  FAILS(call_from(13050, "cuTensorMapSetAllocationClass", &map, 9, nullptr), CUDA_ERROR_INVALID_VALUE);
}

CASE(atomics_between_devices, "all-gpus") {
  start_driver();
  CUatomicOperation operations[] = {CU_ATOMIC_OPERATION_INTEGER_ADD, CU_ATOMIC_OPERATION_CAS};
  unsigned found[2] = {};
  FAILS(D(cuDeviceGetP2PAtomicCapabilities)(found, operations, 2, 0, 0), CUDA_ERROR_INVALID_DEVICE);
  if (GET(int, cudaGetDeviceCount(&out)) < 2) return;
  OK(D(cuDeviceGetP2PAtomicCapabilities)(found, operations, 2, 0, 1));
  if (GET(int, D(cuDeviceGetP2PAttribute)(&out, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, 0, 1)))
    EACH(2, found[i] & CU_ATOMIC_CAPABILITY_SCALAR_32, CU_ATOMIC_CAPABILITY_SCALAR_32);
}

CASE(listeners_and_affinity) {
  start_driver();
  auto log = [](void *, CUlogLevel, char *, size_t) {};
  OK(D(cuLogsUnregisterCallback)(GET(CUlogsCallbackHandle, D(cuLogsRegisterCallback)(log, nullptr, &out))));
  std::string path = "/proc/self/fd/" + std::to_string(scratch_file());
  OK(D(cuLogsDumpToFile)(nullptr, path.c_str(), 0));
  auto notice = [](CUasyncNotificationInfo *, void *, CUasyncCallbackHandle) {};
  auto handle = GET(CUasyncCallbackHandle, D(cuDeviceRegisterAsyncNotification)(0, notice, nullptr, &out));
  OK(D(cuDeviceUnregisterAsyncNotification)(0, handle));
  auto affinity = GET(CUexecAffinityParam, D(cuCtxGetExecAffinity)(&out, CU_EXEC_AFFINITY_TYPE_SM_COUNT));
  EQ((int)affinity.param.smCount.val, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
}

CASE(synchronous_memory_operations_are_set_for_one_allocation) {
  CUdeviceptr first = address(on_device()), second = address(on_device());
  auto is_set = [](CUdeviceptr memory) {
    return GET(unsigned, D(cuPointerGetAttribute)(&out, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, memory));
  };
  for (unsigned value : {1, 0}) {
    OK(D(cuPointerSetAttribute)(&value, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, first));
    EQ(is_set(first), value);
    EQ(is_set(second), 0);
  }
}
