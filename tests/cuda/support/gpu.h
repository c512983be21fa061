// What most cases need from CUDA: the driver's functions, memory, a few kernels, and a way to hold a stream.
// Nothing here is ever freed, as each case has its own process.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <atomic>
#include <vector>

#include "check.h"
#include "system.h"

constexpr size_t MiB = 1 << 20;

// A driver function, looked up under the name that cuda.h gives it: D(cuMemAlloc) is cuMemAlloc_v2.
#define D(function) ((decltype(&function))driver_symbol(SPELLING(function)))
#define SPELLING(name) #name
void *driver_symbol(const char *name);

// Starts the driver without the runtime, and makes device 0's primary context current.
CUcontext start_driver();
void need_two_gpus();
int attribute(CUdevice_attribute which);
size_t free_bytes();

void *zeroed_device_bytes(size_t size);
template <class T = int> T *on_device(size_t count = 1) { return (T *)zeroed_device_bytes(count * sizeof(T)); }
void *zeroed_pinned_bytes(size_t size, unsigned flags);
template <class T = int> T *pinned(size_t count = 1, unsigned flags = 0) {
  return (T *)zeroed_pinned_bytes(count * sizeof(T), flags);
}
template <class T = int> T *managed(size_t count = 1) {
  T *memory;
  MUST(cudaMallocManaged(&memory, count * sizeof(T)));
  return memory;
}
inline CUdeviceptr address(const void *pointer) { return (CUdeviceptr)pointer; }

// Blocking copies on the legacy stream.
void download_bytes(void *host, const void *device, size_t size);
template <class T> std::vector<T> download(const T *device, size_t count) {
  std::vector<T> host(count);
  download_bytes(host.data(), device, count * sizeof(T));
  return host;
}
template <class T> T value_at(const T *device) {
  T host{};
  download_bytes(&host, device, sizeof host);
  return host;
}
template <class T> T *upload(const std::vector<T> &host) {
  T *device = on_device<T>(host.size());
  MUST(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice));
  MUST(cudaStreamSynchronize(0));
  return device;
}

// Checks ints on the device against an expression in `i`.
#define HOLDS(device, count, expected)                               \
  do {                                                               \
    AT(#device);                                                     \
    std::vector<int> downloaded_ = download((int *)(device), count); \
    EACH_NAMED(#device "[i]", count, downloaded_[i], expected);      \
  } while (0)

using Byte = unsigned char;
// Bytes that do not repeat at any short distance, and differ with the seed.
std::vector<Byte> pattern(size_t size, unsigned seed = 1);

cudaStream_t new_stream(unsigned flags = cudaStreamDefault);
cudaEvent_t new_event(unsigned flags = cudaEventDefault);

// Records what `body` puts on the stream that it is given.
template <class F> cudaGraph_t capture(F body) {
  cudaStream_t stream = new_stream();
  MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  body(stream);
  cudaGraph_t graph;
  MUST(cudaStreamEndCapture(stream, &graph));
  return graph;
}
cudaGraphExec_t instantiate(cudaGraph_t graph, unsigned long long flags = 0);
// Launches on the legacy stream, and waits.
void launch_and_wait(cudaGraphExec_t graph);

__global__ void fill_kernel(int *out, int count, int first);
__global__ void add_kernel(int *values, int count, int step);
__global__ void copy_kernel(int *out, const int *in, int count);
// Sets `*started`, spins until `*flag` is not 0 and stores it in `*seen`. It stores -1 when patience runs out.
__global__ void await_kernel(volatile int *started, volatile int *flag, int *seen);

// out[i] = first + i
void fill(int *out, int count, int first, cudaStream_t stream = 0);
// values[i] += step
void add(int *values, int count, int step, cudaStream_t stream = 0);
void copy_by_kernel(int *out, const int *in, int count, cudaStream_t stream = 0);
// Loads those kernels now. Loading one at its first launch may wait for the whole device.
void load_kernels();

// Holds a stream with a host function, which frees the tests of order from any dependence on timing.
// NVIDIA's driver runs host functions one at a time, so only one gate may be closed at once.
class Gate {
 public:
  explicit Gate(cudaStream_t stream);
  Gate(const Gate &) = delete;
  ~Gate() { open(); }
  void open() { *opened = true; }

 private:
  std::atomic<bool> *opened = new std::atomic<bool>(false);
};

// Holds a stream with a running kernel, of which the driver cannot know that it waits for the program.
class KernelGate {
 public:
  KernelGate();
  void close(cudaStream_t stream);
  // Opens it, waits for the device, and checks that the kernel had not run out of patience.
  void open_and_finish();

 private:
  // Whether the kernel has started, whether it may end, and what it saw.
  int *words = pinned(3, cudaHostAllocMapped);
};

// Loads PTX, to which it adds the header, as a library.
cudaLibrary_t load_ptx(const std::string &body);
// Takes the card's memory but for `bytes`, or for half if the card is small. Returns what is left.
size_t fill_card_but(size_t bytes);
