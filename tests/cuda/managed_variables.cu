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

// Outboard keeps the whole blocks of 64 KiB of such a variable on the card, and its two ends in host memory.
constexpr int LARGE = 300001, STRIDE = 997;
__managed__ int large[LARGE];
struct Table {
  int head[30000], middle, tail[30000];
};
__managed__ Table table = {{1, 2}, 3, {4}};

__global__ void add_to_large(int step) {
  for (int i = threadIdx.x * STRIDE; i < LARGE; i += blockDim.x * STRIDE) large[i] += step + table.middle;
}

CASE(large_ones_too) {
  TRUE(table.head[1] == 2 && table.middle == 3 && table.tail[0] == 4 && table.tail[1] == 0);
  for (int i = 0; i < LARGE; i++) large[i] = i;
  for (int round = 1; round <= 3; round++) {
    add_to_large<<<1, 64>>>(-1);
    OK(cudaDeviceSynchronize());
    EACH(LARGE, large[i], i + (i % STRIDE ? 0 : 2 * round));
  }
  HOLDS(large, LARGE, i + (i % STRIDE ? 0 : 6));
}
