// A program that is running while its package is replaced: it computes, waits for a file, and computes again.

#include <cuda_runtime.h>
#include <stdio.h>
#include <unistd.h>

#include "../cuda/support/check.h"

constexpr int N = 32;

__global__ void count(int *out) { out[threadIdx.x] = threadIdx.x; }
__global__ void triple(int *out) { out[threadIdx.x] *= 3; }

CASE(memory_lasts) {
  int *device, host[N] = {};
  OK(cudaMalloc(&device, sizeof host));
  count<<<1, N>>>(device);
  OK(cudaDeviceSynchronize());
  puts("waiting");
  fflush(stdout);
  for (int tenths = 0; tenths < 6000 && access("go-on", F_OK) != 0; tenths++) usleep(100000);
  TRUE(access("go-on", F_OK) == 0);
  triple<<<1, N>>>(device);
  OK(cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost));
  EACH(N, host[i], 3 * i);
}
