// Kernels as people write them. kernels.rs holds what each must give.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cassert>
#include <cstdio>

namespace cg = cooperative_groups;
#define KERNEL extern "C" __global__ void

static __device__ int thread() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL saxpy(int n, float a, const float *x, float *y) {
  for (int i = thread(); i < n; i += gridDim.x * blockDim.x) y[i] = a * x[i] + y[i];
}

template <typename T> __device__ void mathematics(const T *in, T *out) {
  T x = in[thread()], *o = out + 10 * thread();
  o[0] = sin(x), o[1] = cos(x), o[2] = exp(-x / 1000), o[3] = log(x), o[4] = pow(x, T(1.5));
  o[5] = tanh(x), o[6] = atan2(x, T(3)), o[7] = sqrt(x), o[8] = fmod(x, T(0.75)), o[9] = cbrt(x);
}
KERNEL mathematics32(const float *in, float *out) { mathematics(in, out); }
KERNEL mathematics64(const double *in, double *out) { mathematics(in, out); }

KERNEL halves(float *out) {
  __half2 pair = __floats2half2_rn(thread(), 0.5f);
  __nv_bfloat16 wide = __int2bfloat16_rn(thread());
  pair = __hfma2(pair, pair, pair);
  out[thread()] = __low2float(pair) + __high2float(pair) + __bfloat162float(wide + wide);
}

KERNEL collatz(unsigned *steps) {
  unsigned count = 0;
  for (unsigned long long n = thread() + 1; n != 1; count++) n = n % 2 ? 3 * n + 1 : n / 2;
  steps[thread()] = count;
}

struct Triple {
  char tag;
  double value;
  short parts[3];
};
__noinline__ __device__ Triple grow(Triple it, int depth) {
  if (depth == 0) return it;
  Triple inner = grow(it, depth - 1);
  inner.value += it.parts[depth % 3] * it.tag;
  return inner;
}
struct Shape {
  virtual __device__ int area() = 0;
};
struct Square : Shape {
  int side;
  __device__ Square(int side) : side(side) {}
  __device__ int area() { return side * side; }
};
struct Strip : Shape {
  __device__ int area() { return 7; }
};
__device__ Shape *volatile shapes[64];
KERNEL calls(int *out) {
  int i = thread();
  shapes[i] = i % 2 ? (Shape *)new Square(i) : new Strip;
  out[i] = shapes[i]->area() + grow({2, 1.0, {1, 10, 100}}, i % 5).value;
  free(shapes[i]);
}

KERNEL multiply(const float *a, const float *b, float *c, int n) {
  __shared__ float left[8][8];
  extern __shared__ float right[];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 8 + y, column = blockIdx.x * 8 + x;
  float sum = 0;
  for (int tile = 0; tile < n; tile += 8) {
    left[y][x] = a[row * n + tile + x], right[y * 8 + x] = b[(tile + y) * n + column];
    __syncthreads();
    for (int k = 0; k < 8; k++) sum += left[y][k] * right[k * 8 + x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}

KERNEL together(unsigned *out) {
  unsigned i = threadIdx.x, *o = out + 10 * i;
  o[0] = __shfl_up_sync(~0u, i, 3, 8), o[1] = __shfl_down_sync(~0u, i, 5), o[2] = __shfl_sync(~0u, i, 2, 4);
  // The two sides of a branch meet at different copies of one shuffle.
  if (i % 2)
    o[3] = __shfl_xor_sync(~0u, i * 3, 1) + 1000;
  else
    o[3] = __shfl_xor_sync(~0u, i, 1);
  o[4] = __ballot_sync(~0u, i % 3 == 0), o[5] = __match_any_sync(~0u, i / 4), o[6] = __reduce_add_sync(~0u, i);
  o[7] = cg::reduce(cg::tiled_partition<4>(cg::this_thread_block()), i, cg::plus<unsigned>());
  o[8] = cg::reduce(cg::tiled_partition<64>(cg::this_thread_block()), i, cg::plus<unsigned>());
  if (i >= 40) return;
  o[9] = __syncthreads_count(i % 4 == 0);
}

KERNEL locked(int *lock, volatile int *count) {
  while (atomicCAS(lock, 0, 1) != 0) {
  }
  *count = *count + 1;
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL whole_grid(int *values, int *out) {
  values[thread()] = thread();
  cg::this_grid().sync();
  out[thread()] = values[gridDim.x * blockDim.x - 1 - thread()];
}

KERNEL __cluster_dims__(4) neighbours(int *out) {
  __shared__ int own;
  cg::cluster_group cluster = cg::this_cluster();
  own = 10 * blockIdx.x;
  cluster.sync();
  int *next = cluster.map_shared_rank(&own, (cluster.block_rank() + 1) % 4);
  out[blockIdx.x] = *next + cluster.query_shared_rank(next);
  cluster.sync();
}

__device__ int table[4] = {1, 2, 3};
__device__ int *second = &table[1];
struct __attribute__((packed)) Odd {
  char tag;
  int *third;
};
__device__ Odd odd = {5, &table[2]};
__constant__ double scale[2] = {0.5, 100};
__managed__ int shared_with_host = 1000;
KERNEL variables(int *out) { *out = table[3] = *second + *odd.third * odd.tag + scale[1] + shared_with_host++; }

KERNEL speak(int value) {
  printf("%d %5.2f|%-4s|%llx %c %hhd%%\n", value + thread(), 1.5f, "ab", 1ull << 40, 'z', 257);
  __syncthreads();
  assert(thread() != 1);
}

KERNEL sample(cudaTextureObject_t texture, const float2 *at, float *out) {
  out[thread()] = tex2D<float>(texture, at[thread()].x, at[thread()].y);
}
KERNEL fetch(cudaTextureObject_t texture, int *out) { out[thread()] = tex1Dfetch<short2>(texture, thread()).y; }
KERNEL twice(cudaSurfaceObject_t surface) {
  surf2Dwrite(2 * surf2Dread<float>(surface, 4 * threadIdx.x, blockIdx.x), surface, 4 * threadIdx.x, blockIdx.x);
}

KERNEL count_down(cudaGraphConditionalHandle handle, int *left) { cudaGraphSetConditional(handle, --*left > 0); }
