// Thrust and CUB, as a sample of code that nobody wrote with Outboard in mind.

#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sort.h>

#include <algorithm>
#include <cub/device/device_reduce.cuh>

#include "support/gpu.h"

constexpr int N = 3000;

static std::vector<int> scattered() {
  std::vector<int> values(N);
  for (int i = 0; i < N; i++) values[i] = i * 7919 % 1009 - 500;
  return values;
}

CASE(reduce_and_scan) {
  auto host = scattered();
  thrust::device_vector<int> values(host.begin(), host.end());
  for (int i = 1; i < N; i++) host[i] += host[i - 1];
  EQ(thrust::reduce(values.begin(), values.end()), host.back());
  thrust::inclusive_scan(values.begin(), values.end(), values.begin());
  HOLDS(values.data().get(), N, host[i]);
}

CASE(sort) {
  auto host = scattered();
  thrust::device_vector<int> values(host.begin(), host.end());
  thrust::sort(values.begin(), values.end());
  std::sort(host.begin(), host.end());
  HOLDS(values.data().get(), N, host[i]);
}

CASE(cub_on_a_stream) {
  auto host = scattered();
  int *values = upload(host), *sum = on_device(), expected = 0;
  for (int value : host) expected += value;
  cudaStream_t stream = new_stream();
  size_t size = 0;
  OK(cub::DeviceReduce::Sum(nullptr, size, values, sum, N, stream));
  OK(cub::DeviceReduce::Sum(on_device<Byte>(size), size, values, sum, N, stream));
  EQ(value_at(sum), expected);
}
