// When kernels are loaded, and variables that the driver places by itself.
#include "support/gpu.h"

__device__ int numbers[4] = {5, 6, 7, 8};
__global__ void locate_numbers(int **out) { *out = numbers; }

CASE(address_of_a_variable_is_known_though_only_a_kernel_told_it) {
  int **slot = on_device<int *>(), copied[4] = {};
  locate_numbers<<<1, 1>>>(slot);
  int *variable = value_at(slot);
  OK(cudaMemcpy(copied, variable, sizeof copied, cudaMemcpyDefault));
  EACH(4, copied[i], 5 + i);
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, variable)).type, cudaMemoryTypeDevice);
  copied[0] = 1;
  OK(cudaMemcpy(variable + 1, copied, sizeof(int), cudaMemcpyDefault));
  OK(cudaMemset(variable + 2, 0, 2 * sizeof(int)));
  HOLDS(variable, 4, i == 0 ? 5 : i == 1);
}

static int *managed_table(size_t bytes) {
  std::string table = ".visible .global .attribute(.managed) .align 4 .b8 table[" + std::to_string(bytes) + "];";
  return (int *)GET(void *, cudaLibraryGetManaged(&out, nullptr, load_ptx(table), "table"));
}

// A cost that grew with the square of its pages would pass every time limit.
CASE(large_managed_variable) {
  int *last = managed_table(64 * MiB) + 64 * MiB / sizeof(int) - 1;
  fill(last, 1, 4);
  OK(cudaDeviceSynchronize());
  EQ(*last, 4);
}

CASE(copies_of_a_managed_variable_see_the_hosts_stores_and_it_sees_theirs) {
  int *table = managed_table(8192), copied = 0, other = 4;
  table[0] = 3;
  OK(cudaMemcpy(&copied, table, sizeof copied, cudaMemcpyDefault));
  EQ(copied, 3);
  OK(cudaMemcpy(table + 1, &other, sizeof other, cudaMemcpyDefault));
  OK(cudaDeviceSynchronize());
  EQ(table[1], 4);
}

CASE(advice_covers_a_whole_managed_variable) {
  size_t bytes = 256 << 10;
  int *table = managed_table(bytes);
  OK(cudaMemAdvise(table, bytes, cudaMemAdviseSetReadMostly, {cudaMemLocationTypeDevice, 0}));
  EQ(GET(int, cudaMemRangeGetAttribute(&out, sizeof out, cudaMemRangeAttributeReadMostly, table, bytes)), 1);
}

CASE(eager_loading_loads_every_kernel, "CUDA_MODULE_LOADING=EAGER") {
  start_driver();
  const char *ptx = ".version 8.0\n.target sm_75\n.visible .entry a() { ret; }\n.visible .entry b() { ret; }\n";
  CUfunction functions[2];
  OK(D(cuModuleEnumerateFunctions)(functions, 2, GET(CUmodule, D(cuModuleLoadData)(&out, ptx))));
  EACH(2, GET(CUfunctionLoadingState, D(cuFuncIsLoaded)(&out, functions[i])), CU_FUNCTION_LOADING_STATE_LOADED);
}

__global__ void raise_flag(volatile int *flag) { *flag = 1; }

CASE(eager_loading_lets_a_running_kernel_wait_for_a_new_one, "CUDA_MODULE_LOADING=EAGER") {
  int *words = on_device(3);
  cudaStream_t first = new_stream(cudaStreamNonBlocking), second = new_stream(cudaStreamNonBlocking);
  await_kernel<<<1, 1, 0, first>>>(words, words + 1, words + 2);
  sleep_ms(100);
  raise_flag<<<1, 1, 0, second>>>(words + 1);
  OK(cudaDeviceSynchronize());
  EQ(value_at(words + 2), 1);
}
