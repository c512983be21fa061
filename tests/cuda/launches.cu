// Every way to launch a kernel, what a launch may be refused for, and what kernels can ask of the host.

#include <cooperative_groups.h>

#include "support/gpu.h"

constexpr int N = 64;

static CUfunction handle(const void *kernel) { return GET(cudaFunction_t, cudaGetFuncBySymbol(&out, kernel)); }

struct Mixed {
  char small;
  double wide;
  short middle;
  double *out;
};

__global__ void mixed(char small, double wide, short middle, double *out) { *out += small + wide + middle; }

__device__ int touched;
__global__ void touch() { touched++; }

CASE(parameter_forms) {
  Mixed values = {1, 0.5, 20, on_device<double>()};
  CUfunction function = handle((void *)mixed);
  void *pointers[] = {&values.small, &values.wide, &values.middle, &values.out};
  size_t size = sizeof values;
  void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &values, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  CUlaunchAttribute priority = {CU_LAUNCH_ATTRIBUTE_PRIORITY};
  CUlaunchConfig config = {1, 1, 1, 1, 1, 1, 0, nullptr, &priority, 1};
  // Values are taken at the call, although the stream is held.
  Gate gate(0);
  OK(D(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, 0, pointers, nullptr));
  values.middle = 300;
  OK(D(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, 0, nullptr, extra));
  values.middle = 4000;
  OK(D(cuLaunchKernelEx)(&config, function, pointers, nullptr));
  values.middle = 10000;
  OK(D(cuLaunchKernelEx)(&config, (CUfunction)GET(cudaKernel_t, cudaGetKernel(&out, mixed)), nullptr, extra));
  values.middle = -1;
  gate.open();
  FAILS(D(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, 0, pointers, extra), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuLaunchKernel)(function, 1, 1, 1, 1, 1, 1, 0, 0, nullptr, nullptr), CUDA_ERROR_INVALID_VALUE);
  EQ(value_at(values.out), 14326);
  OK(D(cuLaunchKernel)(handle((void *)touch), 1, 1, 1, 1, 1, 1, 0, 0, nullptr, nullptr));
  EQ(GET(int, cudaMemcpyFromSymbol(&out, touched, sizeof out)), 1);
}

struct Large {
  int values[5000];
};

__global__ void pick(int *out, const __grid_constant__ Large large) {
  out[threadIdx.x] = large.values[threadIdx.x * 79];
}

CASE(parameters_beyond_four_kilobytes) {
  static Large large;
  for (int i = 0; i < 5000; i++) large.values[i] = i * 2;
  int *out = on_device(N);
  pick<<<1, N>>>(out, large);
  OK(cudaGetLastError());
  HOLDS(out, N, i * 158);
}

__global__ void __launch_bounds__(64) bounded(int *out) { *out = 1; }

__global__ void use_shared(int *out, int last) {
  extern __shared__ int words[];
  words[last - threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = words[last - (threadIdx.x ^ 1)];
}

CASE(refused_launches_are_not_sticky) {
  int *out = on_device(N), last = 0;
  void *parameters[] = {&out, &last};
  auto launch = [&](const void *kernel, dim3 grid, dim3 block, unsigned shared = 0) {
    CUresult status = D(cuLaunchKernel)(handle(kernel), grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, 0,
                                        parameters, nullptr);
    OK(cudaDeviceSynchronize());
    return status;
  };
  constexpr CUresult INVALID = CUDA_ERROR_INVALID_VALUE;
  FAILS(launch((void *)use_shared, 0, 1), INVALID);
  FAILS(launch((void *)use_shared, 1, 0), INVALID);
  FAILS(launch((void *)use_shared, 1, 2048), INVALID);
  FAILS(launch((void *)use_shared, 1, {32, 32, 2}), INVALID);
  FAILS(launch((void *)use_shared, 1, {1, 1, 65}), INVALID);
  FAILS(launch((void *)use_shared, {1, 65536, 1}, 1), INVALID);
  FAILS(launch((void *)use_shared, 1, 1, 48 * 1024 + 1), INVALID);
  FAILS(launch((void *)bounded, 1, 128), INVALID);
  FAILS(D(cuLaunchKernel)(nullptr, 1, 1, 1, 1, 1, 1, 0, 0, parameters, nullptr), CUDA_ERROR_INVALID_HANDLE);
  bounded<<<1, 2048>>>(out);
  TRUE(cudaGetLastError() != cudaSuccess);
  OK(cudaGetLastError());
  HOLDS(out, N, 0);
  OK(launch((void *)bounded, 1, 64));
  EQ(value_at(out), 1);
}

CASE(shared_memory_by_request_and_occupancy) {
  constexpr int SIZE = 60000;
  int *values = on_device(N), most = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  auto blocks = [](size_t shared) {
    return GET(int, cudaOccupancyMaxActiveBlocksPerMultiprocessor(&out, use_shared, 256, shared));
  };
  EQ(blocks(0), attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) / 256);
  EQ(blocks(SIZE), 0);
  FAILS(cudaFuncSetAttribute(use_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, most + 1), cudaErrorInvalidValue);
  OK(cudaFuncSetAttribute(use_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, SIZE));
  // An answer from before the change must not be given again.
  TRUE(blocks(SIZE) >= 1 && blocks(SIZE) < blocks(0));
  EQ(GET(cudaFuncAttributes, cudaFuncGetAttributes(&out, use_shared)).maxDynamicSharedSizeBytes, SIZE);
  use_shared<<<1, N, SIZE>>>(values, SIZE / 4 - 1);
  OK(cudaGetLastError());
  HOLDS(values, N, i ^ 1);
  OK(cudaFuncSetAttribute(use_shared, cudaFuncAttributeMaxDynamicSharedMemorySize, 1000));
  use_shared<<<1, N, SIZE>>>(values, SIZE / 4 - 1);
  FAILS(cudaGetLastError(), cudaErrorInvalidValue);
  OK(cudaFuncSetCacheConfig(use_shared, cudaFuncCachePreferShared));

  static int asked;
  auto shared_for = [](int threads) -> size_t { return asked++, 0; };
  int grid, block;
  OK(D(cuOccupancyMaxPotentialBlockSize)(&grid, &block, handle((void *)bounded), shared_for, 0, 0));
  EQ(block, 64);
  TRUE(asked > 0 && grid >= attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
}

__global__ void pass_round_grid(int *values, int *out) {
  auto grid = cooperative_groups::this_grid();
  int i = grid.thread_rank();
  values[i] = i * i;
  grid.sync();
  out[i] = values[(i + 32) % grid.size()];
}

CASE(cooperative) {
  int *values = on_device(N), *out = on_device(N);
  void *parameters[] = {&values, &out};
  FAILS(cudaLaunchCooperativeKernel((void *)pass_round_grid, 1 << 20, 32, parameters),
        cudaErrorCooperativeLaunchTooLarge);
  OK(cudaLaunchCooperativeKernel((void *)pass_round_grid, 2, 32, parameters));
  HOLDS(out, N, (i ^ 32) * (i ^ 32));
  OK(cudaMemset(out, 0, N * sizeof(int)));
  cudaLaunchAttribute together = {cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  cudaLaunchConfig_t config = {2, 32, 0, 0, &together, 1};
  OK(cudaLaunchKernelEx(&config, pass_round_grid, values, out));
  HOLDS(out, N, (i ^ 32) * (i ^ 32));
}

__global__ void rank_in_cluster(int *out) {
#if __CUDA_ARCH__ >= 900
  out[blockIdx.x] = __clusterIdx().x * 10 + __clusterRelativeBlockRank();
#endif
}

CASE(clusters) {
  if (attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) < 9) check::skip("needs compute capability 9.0");
  int *ranks = on_device(8);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {4, 1, 1};
  cudaLaunchConfig_t config = {8, 1, 0, 0, &cluster, 1};
  TRUE(GET(int, cudaOccupancyMaxActiveClusters(&out, rank_in_cluster, &config)) > 0);
  TRUE(GET(int, cudaOccupancyMaxPotentialClusterSize(&out, rank_in_cluster, &config)) >= 4);
  OK(cudaLaunchKernelEx(&config, rank_in_cluster, ranks));
  config.gridDim = 6;
  FAILS(cudaLaunchKernelEx(&config, rank_in_cluster, ranks), cudaErrorInvalidClusterSize);
  HOLDS(ranks, 8, i / 4 * 10 + i % 4);
}

CASE(attribute_that_holds_an_event) {
  int *values = on_device(N);
  cudaStream_t stream = new_stream();
  cudaLaunchAttribute started = {cudaLaunchAttributeLaunchCompletionEvent};
  started.val.launchCompletionEvent = {new_event(cudaEventDisableTiming), 0};
  cudaLaunchConfig_t config = {1, N, 0, stream, &started, 1};
  OK(cudaLaunchKernelEx(&config, fill_kernel, values, N, 3));
  OK(cudaEventSynchronize(started.val.launchCompletionEvent.event));
  HOLDS(values, N, 3 + i);
}

CASE(tensor_maps) {
  if (attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) < 9) check::skip("needs compute capability 9.0");
  int *first = on_device(64 * 64), *second = on_device(64 * 64);
  auto encode = [](CUtensorMap *map, void *base, cuuint32_t box_width) {
    cuuint64_t size[] = {64, 64}, stride[] = {256};
    cuuint32_t box[] = {box_width, 8}, step[] = {1, 1};
    return D(cuTensorMapEncodeTiled)(map, CU_TENSOR_MAP_DATA_TYPE_INT32, 2, base, size, stride, box, step,
                                     CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                     CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  alignas(128) CUtensorMap of_first = {}, of_second = {}, wider = {};
  OK(encode(&of_first, first, 8));
  OK(encode(&of_second, second, 8));
  OK(encode(&wider, first, 16));
  TRUE(memcmp(&of_first, &of_second, sizeof of_first) && memcmp(&of_first, &wider, sizeof wider));
  OK(D(cuTensorMapReplaceAddress)(&of_first, second));
  SAME_BYTES(&of_first, &of_second, sizeof of_first);
  FAILS(encode(&wider, first + 1, 8), CUDA_ERROR_INVALID_VALUE);
  FAILS(encode(&wider, first, 512), CUDA_ERROR_INVALID_VALUE);
}

__global__ void speak(int round) { printf("round %d: %s %.2f %lld %#x\n", round, "text", 1.5, -(1ll << 40), 255); }

CASE(printf_reaches_standard_output_by_the_next_wait) {
  OK(cudaFree(nullptr));
  Capture output(STDOUT_FILENO);
  speak<<<1, 1>>>(1);
  speak<<<1, 1>>>(2);
  OK(cudaDeviceSynchronize());
  printf("host\n");
  speak<<<1, 1>>>(3);
  OK(cudaStreamSynchronize(0));
  SAME_TEXT(output.finish().c_str(),
            "round 1: text 1.50 -1099511627776 0xff\nround 2: text 1.50 -1099511627776 0xff\nhost\n"
            "round 3: text 1.50 -1099511627776 0xff\n");
}

__global__ void make_list(int **list) {
  *list = (int *)malloc(8 * sizeof(int));
  for (int i = 0; i < 8; i++) (*list)[i] = i * 9;
}

__global__ void drain_list(int **list, int *out) {
  for (int i = 0; i < 8; i++) out[i] = (*list)[i];
  free(*list);
}

CASE(heap_of_the_device) {
  int **list = on_device<int *>(), *out = on_device(8);
  make_list<<<1, 1>>>(list);
  await_move();
  drain_list<<<1, 1>>>(list, out);
  HOLDS(out, 8, i * 9);
}
