// What managed and pinned memory cost. It takes a size in MiB and a number of sweeps, prints "name value unit", and
// exits 1 on a wrong value. With no sweeps it measures only pinned memory.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "../tests/cuda/support/userfaultfd.h"

#define OK(call)                                  \
  do {                                            \
    if (int status = (call)) {                    \
      fprintf(stderr, "%s: %d\n", #call, status); \
      exit(1);                                    \
    }                                             \
  } while (0)

__global__ void add(int *data, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) data[i]++;
}

// The median time of some rounds, in milliseconds.
template <class Work> double milliseconds(int rounds, Work work) {
  std::vector<double> times;
  for (int round = 0; round < rounds; round++) {
    auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[rounds / 2];
}

// As `milliseconds`, but the mean, so that what only the first round pays counts too.
template <class Work> double mean_milliseconds(int rounds, Work work) {
  auto all_rounds = [&] {
    for (int round = 0; round < rounds; round++) work();
  };
  return milliseconds(1, all_rounds) / rounds;
}

void show(const char *name, double value) { printf("%s %.4f ms\n", name, value); }

void launch_and_wait(int *data, size_t count) {
  int blocks = count > 1 ? 1024 : 1, threads = count > 1 ? 256 : 1;
  add<<<blocks, threads>>>(data, count);
  OK(cudaDeviceSynchronize());
}

void upload(size_t count) {
  std::vector<int> host(count, 1);
  int *device;
  OK(cudaMalloc(&device, 4 * count));
  auto copy = [&] {
    OK(cudaMemcpy(device, host.data(), 4 * count, cudaMemcpyHostToDevice));
    launch_and_wait(device, 1);
  };
  // The first upload to an address may be served from a cache.
  copy();
  show("upload", milliseconds(1, copy));
  OK(cudaFree(device));
}

void managed_memory(size_t count, int rounds, int *small) {
  int *managed, expected = 1;
  OK(cudaMallocManaged(&managed, 4 * count));
  show("fill", milliseconds(1, [&] { std::fill_n(managed, count, 1); }));
  auto sweep = [&] { launch_and_wait(managed, count), expected++; };
  show("first-sweep", milliseconds(1, sweep));
  show("later-sweep", milliseconds(rounds, sweep));
  show("sweep-and-peek", milliseconds(rounds, [&] {
         sweep();
         OK(managed[count / 2] != expected);
       }));
  show("wait-beside-managed", mean_milliseconds(100, [&] { launch_and_wait(small, 1); }));
  show("read-back", milliseconds(1, [&] { OK(std::count(managed, managed + count, expected) != ptrdiff_t(count)); }));
  OK(cudaFree(managed));
}

void pinned_memory(size_t count) {
  int *pinned;
  OK(cudaMallocHost(&pinned, 4 * count));
  std::fill_n(pinned, count, 7);
  launch_and_wait(pinned, 1);
  show("pinned-word", milliseconds(41, [&] { launch_and_wait(pinned, 1); }));
  OK(pinned[0] != 49);
}

int main(int argc, char **argv) {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  OK(argc != 3 || !restrict_userfaultfd());
  const size_t count = size_t(atoi(argv[1])) << 18;
  int *small;
  OK(cudaMalloc(&small, 4));
  launch_and_wait(small, 1);
  if (int sweeps = atoi(argv[2])) {
    upload(count);
    show("wait-alone", mean_milliseconds(200, [&] { launch_and_wait(small, 1); }));
    managed_memory(count, sweeps, small);
  }
  pinned_memory(count);
}
