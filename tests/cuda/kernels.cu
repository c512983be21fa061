// Ordinary kernels give the numbers that the host computes. Run with the static and with the shared runtime.

#include <math.h>

#include "support/gpu.h"

__global__ void vector_add(float *sum, const float *a, const float *b, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) sum[i] = a[i] + b[i];
}

CASE(vector_add) {
  constexpr int N = 1000;
  std::vector<float> a(N), b(N);
  for (int i = 0; i < N; i++) a[i] = i * 0.5f, b[i] = 3 - i * 0.25f;
  float *sum = on_device<float>(N);
  vector_add<<<(N + 127) / 128, 128>>>(sum, upload(a), upload(b), N);
  OK(cudaGetLastError());
  auto result = download(sum, N);
  EACH(N, result[i], a[i] + b[i]);
  OK(cudaFree(sum));
}

__host__ __device__ long long integer_mix(int i) {
  int centred = i * 7919 - 400000;
  unsigned hash = i * 2654435761u;
  long long wide = (long long)centred * 1000003 + (hash >> 7) - (centred >> 3);
  wide += centred / (i + 1) + centred % 13 + hash / 7 + (signed char)hash + (unsigned short)hash;
  return (wide ^ wide / 11) + (hash << (i & 15)) + (centred < 0 ? -centred : centred & 0xff0);
}

// Each step is exact or correctly rounded, so host and device agree to the bit.
__host__ __device__ double float_mix(int i) {
  float single = fmaf(i, 0.3f, -17.5f) / (i + 3);
  double wide = fma((double)single, 1.0 / 3, sqrt(i + 0.5));
  return wide + sqrtf(fabsf(single)) + fminf(single, 0) + floorf(single) + (int)(single * 64);
}

// The number of Collatz steps: every thread takes its own way through loop and branch.
__host__ __device__ int branch_mix(int i) {
  int steps = 0;
  for (unsigned n = i + 1; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
  switch (i % 4) {
    case 0: return steps;
    case 1: return -steps;
    case 2: return steps * steps;
    default: return i;
  }
}

__global__ void mix(long long *integers, double *floats, int *branches) {
  int i = threadIdx.x;
  integers[i] = integer_mix(i);
  floats[i] = float_mix(i);
  branches[i] = branch_mix(i);
}

CASE(arithmetic_and_branches) {
  constexpr int N = 100;
  auto *integers = on_device<long long>(N);
  auto *floats = on_device<double>(N);
  int *branches = on_device(N);
  mix<<<1, N>>>(integers, floats, branches);
  auto integer_results = download(integers, N);
  auto float_results = download(floats, N);
  EACH(N, integer_results[i], integer_mix(i));
  EACH(N, float_results[i], float_mix(i));
  HOLDS(branches, N, branch_mix(i));
}

__global__ void number_threads(int *out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = block * 1000 + thread;
}

__global__ void block_sums(int *sums, const int *values) {
  __shared__ int partial[128];
  partial[threadIdx.x] = values[blockIdx.x * 128 + threadIdx.x];
  for (int stride = 64; stride > 0; stride /= 2) {
    __syncthreads();
    if (threadIdx.x < stride) partial[threadIdx.x] += partial[threadIdx.x + stride];
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}

__global__ void reverse(int *values) {
  extern __shared__ int staged[];
  staged[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  values[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}

CASE(grids_shared_memory_and_barriers) {
  int *values = on_device(720), *sums = on_device(4);
  number_threads<<<dim3(2, 3, 4), dim3(5, 3, 2)>>>(values);
  HOLDS(values, 720, i / 30 * 1000 + i % 30);
  fill(values, 512, 0);
  block_sums<<<4, 128>>>(sums, values);
  HOLDS(sums, 4, 128 * 128 * i + 127 * 64);
  reverse<<<1, 200, 200 * sizeof(int)>>>(values);
  HOLDS(values, 200, 199 - i);
}

__global__ void shuffle(int *sums, int *scans, int *rotated, int *votes) {
  int i = threadIdx.x, lane = i % 32, sum = i, scan = 1;
  for (int distance = 1; distance < 32; distance *= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
    int below = __shfl_up_sync(~0u, scan, distance);
    if (lane >= distance) scan += below;
  }
  sums[i] = sum;
  scans[i] = scan;
  rotated[i] = __shfl_sync(~0u, i, (lane + 1) % 32) * 100 + __shfl_down_sync(~0u, i, 2);
  votes[i] = __ballot_sync(~0u, lane % 8 == 0);
}

struct Tally {
  int sum, largest, smallest, swapped, bins[4];
  unsigned bits;
  float halves;
  unsigned long long wide;
};

__global__ void tally(Tally *tally) {
  __shared__ int bins[4];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (threadIdx.x < 4) bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&bins[i % 4], 1);
  atomicAdd(&tally->sum, i);
  atomicMax(&tally->largest, i);
  atomicMin(&tally->smallest, -i);
  atomicOr(&tally->bits, 1u << i % 20);
  atomicAdd(&tally->halves, 0.5f);
  atomicAdd(&tally->wide, 1ull << 33);
  if (atomicCAS(&tally->swapped, 0, 1) == 0) atomicAdd(&tally->sum, 1000000);
  __syncthreads();
  if (threadIdx.x < 4) atomicAdd(&tally->bins[threadIdx.x], bins[threadIdx.x]);
}

CASE(shuffles_and_atomics) {
  int *sums = on_device(64), *scans = on_device(64), *rotated = on_device(64), *votes = on_device(64);
  shuffle<<<1, 64>>>(sums, scans, rotated, votes);
  HOLDS(sums, 64, 496 + i / 32 * 1024);
  HOLDS(scans, 64, i % 32 + 1);
  HOLDS(rotated, 64, (i / 32 * 32 + (i + 1) % 32) * 100 + (i % 32 < 30 ? i + 2 : i));
  HOLDS(votes, 64, 0x01010101);

  Tally *shared = on_device<Tally>();
  tally<<<8, 64>>>(shared);
  Tally result = value_at(shared);
  EQ(result.sum, 511 * 256 + 1000000);
  EQ(result.largest, 511);
  EQ(result.smallest, -511);
  EQ(result.bits, 0xfffff);
  EQ(result.halves, 256);
  EQ(result.wide, 512ull << 33);
  EACH(4, result.bins[i], 128);
}

__device__ int total = 5;
__device__ int table[16];
__constant__ int weights[4] = {1, 2, 3, 4};

__global__ void weigh() {
  table[threadIdx.x] = weights[threadIdx.x % 4] * threadIdx.x;
  atomicAdd(&total, 1);
}

CASE(device_variables) {
  EQ(GET(int, cudaMemcpyFromSymbol(&out, total, sizeof out)), 5);
  int replacement[2] = {30, 40}, expected[4] = {1, 2, 30, 40};
  OK(cudaMemcpyToSymbol(weights, replacement, sizeof replacement, 2 * sizeof(int)));
  weigh<<<1, 16>>>();
  EQ(GET(int, cudaMemcpyFromSymbol(&out, total, sizeof out)), 21);
  EQ(GET(size_t, cudaGetSymbolSize(&out, table)), 64);
  int *pointer = (int *)GET(void *, cudaGetSymbolAddress(&out, table));
  add(pointer, 16, 1);
  HOLDS(pointer, 16, expected[i % 4] * i + 1);
  EQ(GET(int, cudaMemcpy(&out, pointer + 1, sizeof out, cudaMemcpyDefault)), 3);
  FAILS(cudaMemcpyToSymbol(total, replacement, sizeof replacement), cudaErrorInvalidValue);
}

struct Node {
  int value;
  Node *next;
};

struct Walk {
  char scale;
  Node *start;
  short offsets[3];
};

__global__ void walk(char bias, Walk walk, double factor, int *out) {
  int sum = 0;
  for (Node *node = walk.start; node; node = node->next) sum = sum * walk.scale + node->value;
  *out = sum * factor + walk.offsets[2] + bias;
}

CASE(pointers_inside_structures) {
  Node *list = nullptr;
  for (int value = 1; value <= 4; value++) list = upload(std::vector<Node>{{value, list}});
  int *out = on_device();
  walk<<<1, 1>>>(3, {10, list, {0, 0, 20}}, 100.0, out);
  EQ(value_at(out), 432123);
}
