// Finding the driver's functions, by name and by version, and what they answer before cuInit or without outputs.

#include <cudaTypedefs.h>
#include <dlfcn.h>

#include "support/gpu.h"

using FourArguments = CUresult (*)(const char *, void **, int, cuuint64_t);

// Both forms must give the same function.
static void *find(const char *name, int version, cuuint64_t flags = CU_GET_PROC_ADDRESS_DEFAULT) {
  void *function = nullptr;
  CUdriverProcAddressQueryResult found;
  MUST(D(cuGetProcAddress)(name, &function, version, flags, &found));
  EQ(found, CU_GET_PROC_ADDRESS_SUCCESS);
  EQ(GET(void *, ((FourArguments)driver_symbol("cuGetProcAddress"))(name, &out, version, flags)), function);
  if (!TRUE(function)) check::give_up();
  return function;
}

// Calls the variant that a caller of `version` gets, with exactly these arguments.
template <class... Arguments> static CUresult call(const char *name, int version, Arguments... arguments) {
  return ((CUresult (*)(Arguments...))find(name, version))(arguments...);
}

CASE(context_creation_of_each_version) {
  MUST(call("cuInit", 2000, 0));
  auto check_and_destroy = [](CUcontext context, unsigned flags) {
    EQ(GET(unsigned, D(cuCtxGetFlags)(&out)) & CU_CTX_SCHED_MASK, flags);
    EQ(GET(CUdevice, call("cuCtxGetDevice", 12090, &out)), 0);
    EQ(GET(CUdevice, call("cuCtxGetDevice", 13000, &out, context)), 0);
    OK(call("cuCtxSynchronize", 2000));
    OK(call("cuCtxSynchronize", 13000, context));
    OK(call("cuCtxDestroy", 11080, context));
  };
  check_and_destroy(GET(CUcontext, call("cuCtxCreate", 11030, &out, CU_CTX_SCHED_SPIN, 0)), CU_CTX_SCHED_SPIN);
  check_and_destroy(GET(CUcontext, call("cuCtxCreate", 11080, &out, nullptr, 0, CU_CTX_SCHED_YIELD, 0)),
                    CU_CTX_SCHED_YIELD);
  CUctxCreateParams parameters = {};
  check_and_destroy(GET(CUcontext, call("cuCtxCreate", 13000, &out, &parameters, CU_CTX_SCHED_BLOCKING_SYNC, 0)),
                    CU_CTX_SCHED_BLOCKING_SYNC);
}

CASE(capture_and_graph_calls_of_each_version) {
  int *device = on_device();
  cudaGraph_t graph = capture([&](cudaStream_t stream) {
    add(device, 1, 2, stream);
    add(device, 1, 3, stream);
    CUstreamCaptureStatus status[3] = {};
    cuuint64_t id[3] = {};
    CUgraph graph[3] = {};
    const CUgraphNode *nodes[3] = {};
    const CUgraphEdgeData *edges;
    size_t count[3] = {};
    OK(call("cuStreamGetCaptureInfo", 10010, stream, &status[0], &id[0]));
    OK(call("cuStreamGetCaptureInfo", 11080, stream, &status[1], &id[1], &graph[1], &nodes[1], &count[1]));
    OK(call("cuStreamGetCaptureInfo", 13000, stream, &status[2], &id[2], &graph[2], &nodes[2], &edges, &count[2]));
    EACH(3, status[i], CU_STREAM_CAPTURE_STATUS_ACTIVE);
    EACH(3, id[i], id[0]);
    TRUE(graph[1] && graph[1] == graph[2]);
    TRUE(count[1] == 1 && count[2] == 1);
  });
  EQ(GET(size_t, call("cuGraphGetEdges", 11080, graph, nullptr, nullptr, &out)), 1);
  EQ(GET(size_t, call("cuGraphGetEdges", 12030, graph, nullptr, nullptr, nullptr, &out)), 1);
  CUgraphNode culprit;
  auto executable = GET(CUgraphExec, call("cuGraphInstantiate", 11080, &out, graph, &culprit, nullptr, 0ul));
  EQ(GET(CUgraphExecUpdateResult, call("cuGraphExecUpdate", 11080, executable, graph, &culprit, &out)),
     CU_GRAPH_EXEC_UPDATE_SUCCESS);
  EQ(GET(CUgraphExecUpdateResultInfo, call("cuGraphExecUpdate", 12000, executable, graph, &out)).result,
     CU_GRAPH_EXEC_UPDATE_SUCCESS);
  launch_and_wait(executable);
  EQ(value_at(device), 5);
}

CASE(lookup_results) {
  auto four = (FourArguments)driver_symbol("cuGetProcAddress");
  void *function = &function;
  CUdriverProcAddressQueryResult found;
  OK(D(cuGetProcAddress)("cuNoSuchFunction", &function, 13000, 0, &found));
  TRUE(!function && found == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  FAILS(four("cuNoSuchFunction", &function, 11080, 0), CUDA_ERROR_NOT_FOUND);
  function = &function;
  OK(D(cuGetProcAddress)("cuLibraryLoadData", &function, 11080, 0, &found));
  EQ(function, nullptr);
  EQ(found, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);

  // The lookup finds itself, in both forms.
  void *version = find("cuDriverGetVersion", 2020);
  EQ(GET(void *, call("cuGetProcAddress", 11030, "cuDriverGetVersion", &out, 2020, 0ul)), version);
  EQ(GET(void *, call("cuGetProcAddress", 12000, "cuDriverGetVersion", &out, 2020, 0ul, &found)), version);
  EQ(found, CU_GET_PROC_ADDRESS_SUCCESS);

  MUST(D(cuInit)(0));
  const void *table = nullptr;
  CUuuid invented = {{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}};
  TRUE(D(cuGetExportTable)(&table, &invented) != CUDA_SUCCESS);
  EQ(table, nullptr);
}

// NVIDIA's driver crashes on a null name.
CASE(lookup_with_null_arguments, "outboard") {
  void *function;
  CUdriverProcAddressQueryResult found;
  FAILS(D(cuGetProcAddress)(nullptr, &function, 13000, 0, &found), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuGetProcAddress)("cuInit", nullptr, 13000, 0, &found), CUDA_ERROR_INVALID_VALUE);
}

// The list has names from several releases, so no single driver of NVIDIA's need export them all.
CASE(every_name_is_exported, "outboard") {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  std::string names = built_file("exports.txt"), missing;
  TRUE(count_of(names, "\n") > 600);
  for (char *name = strtok(names.data(), "\n"); name; name = strtok(nullptr, "\n"))
    if (!dlsym(library, name)) missing += std::string(name) + " ";
  SAME_TEXT(missing.c_str(), "");
}

CASE(per_thread_variants) {
  constexpr cuuint64_t PER_THREAD = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  int *device = on_device(2);
  auto id = [](void *function, CUstream stream) {
    return GET(unsigned long long, ((decltype(&cuStreamGetId))function)(stream, &out));
  };
  void *legacy = find("cuStreamGetId", 12000, CU_GET_PROC_ADDRESS_LEGACY_STREAM);
  EQ(id(find("cuStreamGetId", 12000, PER_THREAD), 0), id(legacy, CU_STREAM_PER_THREAD));
  EQ(id(driver_symbol("cuStreamGetId_ptsz"), 0), id(legacy, CU_STREAM_PER_THREAD));
  EQ(id(driver_symbol("cuStreamGetId_ptsz"), CU_STREAM_LEGACY), id(legacy, 0));

  // The legacy stream would wait for this blocking stream.
  Gate gate(new_stream());
  int sent = 6;
  OK(((decltype(&cuMemsetD32Async))find("cuMemsetD32Async", 12000, PER_THREAD))(address(device), 5, 1, 0));
  OK(((decltype(&cuMemcpyHtoD))driver_symbol("cuMemcpyHtoD_v2_ptds"))(address(device + 1), &sent, 4));
  auto read = (decltype(&cuMemcpyDtoH))find("cuMemcpyDtoH", 12000, PER_THREAD);
  EACH(2, GET(int, read(&out, address(device + i), 4)), 5 + i);
  OK(((decltype(&cuStreamSynchronize))find("cuStreamSynchronize", 12000, PER_THREAD))(0));
}

CASE(before_init_and_without_outputs) {
  int count;
  CUdeviceptr pointer;
  CUcontext context;
  CUstream stream;
  const char *text = "";
  FAILS(D(cuDeviceGetCount)(&count), CUDA_ERROR_NOT_INITIALIZED);
  FAILS(D(cuCtxGetCurrent)(&context), CUDA_ERROR_NOT_INITIALIZED);
  FAILS(D(cuMemAlloc)(&pointer, 16), CUDA_ERROR_NOT_INITIALIZED);
  TRUE(GET(int, D(cuDriverGetVersion)(&out)) >= 13000);
  SAME_TEXT(GET(const char *, D(cuGetErrorName)(CUDA_ERROR_OUT_OF_MEMORY, &out)), "CUDA_ERROR_OUT_OF_MEMORY");
  // PyTorch and others search messages for these words.
  SAME_TEXT(GET(const char *, D(cuGetErrorString)(CUDA_ERROR_OUT_OF_MEMORY, &out)), "out of memory");
  FAILS(D(cuGetErrorString)((CUresult)998, &text), CUDA_ERROR_INVALID_VALUE);
  EQ(text, nullptr);
  FAILS(D(cuInit)(0x80), CUDA_ERROR_INVALID_VALUE);

  MUST(D(cuInit)(0));
  OK(D(cuInit)(0));
  FAILS(D(cuMemAlloc)(&pointer, 16), CUDA_ERROR_INVALID_CONTEXT);
  FAILS(D(cuStreamCreate)(&stream, 0), CUDA_ERROR_INVALID_CONTEXT);
  FAILS(D(cuCtxGetDevice)(&count), CUDA_ERROR_INVALID_CONTEXT);
  FAILS(D(cuCtxSynchronize)(), CUDA_ERROR_INVALID_CONTEXT);

  start_driver();
  constexpr CUresult INVALID = CUDA_ERROR_INVALID_VALUE;
  FAILS(D(cuDriverGetVersion)(nullptr), INVALID);
  FAILS(D(cuDeviceGetCount)(nullptr), INVALID);
  FAILS(D(cuDeviceGet)(nullptr, 0), INVALID);
  FAILS(D(cuDeviceGetName)(nullptr, 64, 0), INVALID);
  FAILS(D(cuDeviceGetUuid)(nullptr, 0), INVALID);
  FAILS(D(cuDeviceTotalMem)(nullptr, 0), INVALID);
  FAILS(D(cuDeviceGetAttribute)(nullptr, CU_DEVICE_ATTRIBUTE_WARP_SIZE, 0), INVALID);
  FAILS(D(cuDevicePrimaryCtxRetain)(nullptr, 0), INVALID);
  FAILS(D(cuCtxGetCurrent)(nullptr), INVALID);
  FAILS(D(cuCtxGetDevice)(nullptr), INVALID);
  FAILS(D(cuCtxGetLimit)(nullptr, CU_LIMIT_STACK_SIZE), INVALID);
  FAILS(D(cuMemAlloc)(nullptr, 16), INVALID);
  FAILS(D(cuMemHostAlloc)(nullptr, 16, 0), INVALID);
  FAILS(D(cuMemAllocManaged)(nullptr, 16, CU_MEM_ATTACH_GLOBAL), INVALID);
  FAILS(D(cuStreamCreate)(nullptr, 0), INVALID);
  FAILS(D(cuStreamIsCapturing)(0, nullptr), INVALID);
  FAILS(D(cuEventCreate)(nullptr, 0), INVALID);
  FAILS(D(cuGraphCreate)(nullptr, 0), INVALID);
  FAILS(D(cuModuleLoadData)(nullptr, built_file("sample.ptx").c_str()), INVALID);
  // These outputs are optional.
  OK(D(cuCtxGetStreamPriorityRange)(nullptr, nullptr));
  OK(D(cuMemGetAddressRange)(nullptr, nullptr, address(on_device())));
  OK(D(cuCtxPopCurrent)(nullptr));
}
