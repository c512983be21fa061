// Thrust and CUB as a C++ program uses them. uses_kernels.py describes the input and the output.
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>
#include <thrust/scan.h>
#include <thrust/sort.h>
#include <cstdio>
#include <cub/device/device_histogram.cuh>

static void report(const char *label, const thrust::host_vector<unsigned> &values) {
  unsigned hash = 0;
  for (unsigned value : values) hash = hash * 31 + value;
  printf("%s %u\n", label, hash);
}

static int run() {
  const int count = 100000;
  thrust::host_vector<unsigned> input(count);
  unsigned state = 1;
  for (unsigned &value : input) value = (state = state * 1664525 + 1013904223) >> 16;

  thrust::device_vector<unsigned> values = input, bins(64);
  thrust::sort(values.begin(), values.end());
  report("sorted", values);

  auto histogram = [&](void *scratch, size_t &size) {
    return cub::DeviceHistogram::HistogramEven(scratch, size, values.data().get(), bins.data().get(), 65, 0u, 65536u,
                                               count);
  };
  void *scratch = nullptr;
  size_t size = 0;
  if (histogram(nullptr, size) || cudaMallocAsync(&scratch, size, 0) || histogram(scratch, size) ||
      cudaFreeAsync(scratch, 0))
    return 1;
  report("histogram", bins);

  thrust::inclusive_scan(values.begin(), values.end(), values.begin());
  report("sums", values);
  return cudaDeviceSynchronize();
}

int main() {
  do {
    if (run()) return 1;
    puts(""), fflush(stdout);
  } while (getchar() != EOF);
}
