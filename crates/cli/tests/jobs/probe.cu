// Prints the architecture that its kernel was compiled for, its number of GPUs, and the square of its argument.

#include <cstdio>
#include <cstdlib>

__global__ void probe(int *out, int value) {
#ifdef __CUDA_ARCH__
  out[0] = __CUDA_ARCH__;
#endif
  out[1] = value * value;
}

int main(int argc, char **argv) {
  int *device, host[2], gpus;
  if (cudaGetDeviceCount(&gpus) || cudaMalloc(&device, sizeof host)) return 3;
  probe<<<1, 1>>>(device, argc > 1 ? atoi(argv[1]) : 0);
  if (cudaGetLastError() || cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost)) return 4;
  printf("%d %d %d\n", host[0], gpus, host[1]);
}
