// Two runtimes of different releases share one process, and its context, streams and memory.

#include <cuda_runtime.h>
#include <dlfcn.h>

#include "../cuda/support/check.h"

constexpr int N = 32;

__global__ void add_index(int *values) { values[threadIdx.x] += threadIdx.x; }

CASE(share_a_context) {
  void *plugin = dlopen("$ORIGIN/plugin.so", RTLD_NOW);
  if (!TRUE(plugin)) return;
  auto triple = (int (*)(int **, const int *, int, cudaStream_t))dlsym(plugin, "plugin_triple");
  TRUE(((int (*)())dlsym(plugin, "plugin_runtime_version"))() != CUDART_VERSION);
  // After the reset, the plugin's runtime must learn that its context is gone.
  for (int round = 0; round < 2; round++) {
    int *values, *tripled, host[N];
    MUST(cudaMalloc(&values, sizeof host));
    auto stream = GET(cudaStream_t, cudaStreamCreate(&out));
    OK(cudaMemsetAsync(values, 0, sizeof host, stream));
    add_index<<<1, N, 0, stream>>>(values);
    MUST(triple(&tripled, values, N, stream));
    add_index<<<1, N, 0, stream>>>(tripled);
    OK(cudaMemcpy(host, tripled, sizeof host, cudaMemcpyDeviceToHost));
    EACH(N, host[i], 4 * i);
    OK(cudaFree(tripled));
    OK(cudaDeviceReset());
  }
}
