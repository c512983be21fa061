// A program with relocatable device code, whose image reaches the driver in another wrapper than usual.

#include "support/gpu.h"

constexpr int N = 32;

__device__ int bias = 1000;

__noinline__ __device__ int biased(int value) { return value + bias; }

__global__ void child(int *out) { out[threadIdx.x] += biased(threadIdx.x); }

__global__ void parent(int *out) { child<<<1, N>>>(out + threadIdx.x * N); }

CASE(calls_and_launches_from_the_device) {
  int *values = on_device(2 * N);
  child<<<1, N>>>(values);
  OK(cudaGetLastError());
  HOLDS(values, N, 1000 + i);
  parent<<<1, 2>>>(values);
  OK(cudaGetLastError());
  HOLDS(values, 2 * N, (1000 + i % N) * (i < N ? 2 : 1));
}
