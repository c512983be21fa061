// `__managed__` variables. They have a program to themselves, as the runtime loads their module when it starts.

#include "support/gpu.h"

__managed__ int total = 5;
__managed__ int squares[32];

__global__ void square(int bias) {
  squares[threadIdx.x] = squares[threadIdx.x] * squares[threadIdx.x] + bias;
  atomicAdd(&total, 1);
}

CASE(host_and_device_share_them) {
  EQ(total, 5);
  total += 100;
  for (int i = 0; i < 32; i++) squares[i] = i;
  square<<<1, 32>>>(1);
  OK(cudaDeviceSynchronize());
  EQ(total, 137);
  EACH(32, squares[i], i * i + 1);
  // The host's address of one serves other kernels, and copies.
  add(squares, 32, 2);
  HOLDS(squares, 32, i * i + 3);
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, squares)).type, cudaMemoryTypeManaged);
  EQ(GET(int, cudaMemcpyFromSymbol(&out, total, sizeof out)), 137);
}
