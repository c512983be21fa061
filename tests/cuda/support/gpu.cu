#include <dlfcn.h>

#include "gpu.h"

void *driver_symbol(const char *name) {
  static void *library = dlopen("libcuda.so.1", RTLD_NOW);
  void *symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) {
    printf("libcuda.so.1 does not offer %s\n", name);
    fflush(stdout);
    check::give_up();
  }
  return symbol;
}

CUcontext start_driver() {
  CUcontext context;
  MUST(D(cuInit)(0));
  MUST(D(cuDevicePrimaryCtxRetain)(&context, 0));
  MUST(D(cuCtxSetCurrent)(context));
  return context;
}

void need_two_gpus() {
  int count;
  MUST(cudaGetDeviceCount(&count));
  if (count < 2) check::skip("needs two GPUs");
}

int attribute(CUdevice_attribute which) {
  MUST(D(cuInit)(0));
  return GET(int, D(cuDeviceGetAttribute)(&out, which, 0));
}

size_t free_bytes() {
  size_t total;
  return GET(size_t, cudaMemGetInfo(&out, &total));
}

void *zeroed_device_bytes(size_t size) {
  void *memory;
  MUST(cudaMalloc(&memory, size));
  MUST(cudaMemset(memory, 0, size));
  // Non-blocking streams would not wait for the memset.
  MUST(cudaStreamSynchronize(0));
  return memory;
}

void *zeroed_pinned_bytes(size_t size, unsigned flags) {
  void *memory;
  MUST(cudaHostAlloc(&memory, size, flags));
  return memset(memory, 0, size);
}

void download_bytes(void *host, const void *device, size_t size) {
  check::status(check::outcome(cudaMemcpy(host, device, size, cudaMemcpyDeviceToHost), 0),
                {__FILE__, __LINE__, "a download"});
}

std::vector<Byte> pattern(size_t size, unsigned seed) {
  std::vector<Byte> bytes(size);
  Byte *out = bytes.data();
  unsigned long state = seed * 0x9e3779b97f4a7c15;
  for (size_t at = 0; at < size; at += sizeof state) {
    state = (state ^ state >> 29) * 6364136223846793005 + 1;
    memcpy(out + at, &state, size - at < sizeof state ? size - at : sizeof state);
  }
  return bytes;
}

cudaStream_t new_stream(unsigned flags) { return GET(cudaStream_t, cudaStreamCreateWithFlags(&out, flags)); }

cudaEvent_t new_event(unsigned flags) { return GET(cudaEvent_t, cudaEventCreateWithFlags(&out, flags)); }

cudaGraphExec_t instantiate(cudaGraph_t graph, unsigned long long flags) {
  cudaGraphExec_t executable;
  MUST(cudaGraphInstantiateWithFlags(&executable, graph, flags));
  return executable;
}

void launch_and_wait(cudaGraphExec_t graph) {
  OK(cudaGraphLaunch(graph, 0));
  OK(cudaStreamSynchronize(0));
}

__global__ void fill_kernel(int *out, int count, int first) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = first + i;
}

__global__ void add_kernel(int *values, int count, int step) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] += step;
}

__global__ void copy_kernel(int *out, const int *in, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) out[i] = in[i];
}

static __device__ unsigned long long nanoseconds() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void await_kernel(volatile int *started, volatile int *flag, int *seen) {
  *started = 1;
  __threadfence_system();
  unsigned long long deadline = nanoseconds() + PATIENCE_S * 1000000000ull;
  while (*flag == 0 && nanoseconds() < deadline) __nanosleep(100000);
  *seen = *flag ? *flag : -1;
}

static constexpr int BLOCK = 32;
static int blocks(int count) { return (count + BLOCK - 1) / BLOCK; }

void fill(int *out, int count, int first, cudaStream_t stream) {
  fill_kernel<<<blocks(count), BLOCK, 0, stream>>>(out, count, first);
  OK(cudaGetLastError());
}

void add(int *values, int count, int step, cudaStream_t stream) {
  add_kernel<<<blocks(count), BLOCK, 0, stream>>>(values, count, step);
  OK(cudaGetLastError());
}

void copy_by_kernel(int *out, const int *in, int count, cudaStream_t stream) {
  copy_kernel<<<blocks(count), BLOCK, 0, stream>>>(out, in, count);
  OK(cudaGetLastError());
}

void load_kernels() {
  for (auto kernel : {(void *)fill_kernel, (void *)add_kernel, (void *)copy_kernel, (void *)await_kernel})
    GET(cudaFuncAttributes, cudaFuncGetAttributes(&out, kernel));
}

Gate::Gate(cudaStream_t stream) {
  load_kernels();
  auto hold = [](void *opened) {
    bool opened_in_time = eventually([&] { return ((std::atomic<bool> *)opened)->load(); });
    TRUE(opened_in_time);
  };
  MUST(cudaLaunchHostFunc(stream, hold, opened));
}

KernelGate::KernelGate() { load_kernels(); }

void KernelGate::close(cudaStream_t stream) {
  await_kernel<<<1, 1, 0, stream>>>(words, words + 1, words + 2);
  TRUE(eventually([&] { return *(volatile int *)words; }));
}

void KernelGate::open_and_finish() {
  *(volatile int *)(words + 1) = 1;
  OK(cudaDeviceSynchronize());
  int opened_in_time = words[2];
  EQ(opened_in_time, 1);
}

cudaLibrary_t load_ptx(const std::string &body) {
  MUST(cudaFree(nullptr));
  // A library may read its text until it is unloaded.
  auto text = new std::string(".version 8.0\n.target sm_75\n.address_size 64\n" + body + "\n");
  return GET(cudaLibrary_t, cudaLibraryLoadData(&out, text->c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
}

size_t fill_card_but(size_t bytes) {
  size_t free = free_bytes();
  size_t left = bytes < free / 2 ? bytes : free / 2;
  GET(void *, cudaMalloc(&out, (free - left) / (2 * MiB) * (2 * MiB)));
  return free_bytes();
}
