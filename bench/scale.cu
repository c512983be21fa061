// What calls cost with ten times the allocations, streams and kernels, as a multiple of what they cost before.
// One "name ratio times" line each. Build: nvcc -O2 -arch=native scale.cu
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#define CHECK(call)                                              \
  do {                                                           \
    cudaError_t e = (call);                                      \
    if (e) {                                                     \
      fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(e)); \
      exit(1);                                                   \
    }                                                            \
  } while (0)

static double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static std::vector<void *> allocations;
static std::vector<cudaStream_t> streams;
static std::vector<cudaKernel_t> kernels;
static std::vector<cudaLibrary_t> libraries;
static unsigned *total, launched;

static void launch(cudaKernel_t kernel, cudaStream_t stream) {
  void *params[] = {&total};
  CHECK(cudaLaunchKernel((void *)kernel, 1, 1, params, 0, stream));
  launched++;
}

// Calls go round 100 objects, spread over all that exist. More would measure the processor's caches.
template <class T> static T one_of(const std::vector<T> &all, size_t i) { return all[i % 100 * (all.size() / 100)]; }

// Leaves `units` times 2,000 allocations with holes between them, 50 streams and 100 kernels, all of them used once.
static void resize(size_t units) {
  for (; allocations.size() > units * 2000; allocations.pop_back()) CHECK(cudaFree(allocations.back()));
  for (; streams.size() > units * 50; streams.pop_back()) CHECK(cudaStreamDestroy(streams.back()));
  for (; libraries.size() > units; libraries.pop_back(), kernels.resize(libraries.size() * 100))
    CHECK(cudaLibraryUnload(libraries.back()));
  std::vector<void *> holes;
  while (allocations.size() < units * 2000) {
    CHECK(cudaMalloc(&holes.emplace_back(), 1024));
    CHECK(cudaMalloc(&allocations.emplace_back(), 1024));
  }
  for (void *hole : holes) CHECK(cudaFree(hole));
  while (libraries.size() < units) {
    std::string text = ".version 7.0\n.target sm_70\n.address_size 64\n";
    for (int i = 0; i < 100; i++)
      text += ".entry k" + std::to_string(i) +
              "(.param .u64 at) { .reg .u64 %a; ld.param.u64 %a, [at]; red.global.add.u32 [%a], 1; ret; }\n";
    CHECK(cudaLibraryLoadData(&libraries.emplace_back(), text.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    for (int i = 0; i < 100; i++) {
      CHECK(cudaLibraryGetKernel(&kernels.emplace_back(), libraries.back(), ("k" + std::to_string(i)).c_str()));
      launch(kernels.back(), 0);
    }
  }
  while (streams.size() < units * 50) {
    CHECK(cudaStreamCreate(&streams.emplace_back()));
    launch(kernels[0], streams.back());
  }
  CHECK(cudaDeviceSynchronize());
}

int main() {
  cudaEvent_t event;
  cudaPointerAttributes attributes;
  void *pointer;
  CHECK(cudaMalloc(&total, 4));
  CHECK(cudaMemset(total, 0, 4));
  CHECK(cudaEventCreate(&event));
  struct Call {
    const char *name;
    std::function<void(size_t)> make;
    double least[2] = {1e9, 1e9};
  } calls[] = {
      {"launch", [&](size_t i) { launch(one_of(kernels, i), streams[0]); }},
      {"launch-and-sync",
       [&](size_t) {
         launch(kernels[0], 0);
         CHECK(cudaDeviceSynchronize());
       }},
      {"event-record", [&](size_t) { CHECK(cudaEventRecord(event, streams[0])); }},
      {"malloc-free",
       [&](size_t) {
         CHECK(cudaMalloc(&pointer, 4096));
         CHECK(cudaFree(pointer));
       }},
      {"malloc-free-async",
       [&](size_t) {
         CHECK(cudaMallocAsync(&pointer, 4096, streams[0]));
         CHECK(cudaFreeAsync(pointer, streams[0]));
       }},
      {"pointer-attributes", [&](size_t i) { CHECK(cudaPointerGetAttributes(&attributes, one_of(allocations, i))); }},
      {"memset", [&](size_t i) { CHECK(cudaMemsetAsync(one_of(allocations, i), 0, 4, streams[0])); }},
  };
  // The least of many short samples, in interleaved rounds, is the one that the machine's noise has spared.
  size_t made = 0;
  for (int round = 0; round < 4; round++) {
    resize(round % 2 ? 10 : 1);
    for (int sample = 0; sample < 15; sample++)
      for (Call &call : calls) {
        double start = now();
        for (int i = 0; i < 200; i++) call.make(made++);
        call.least[round % 2] = std::min(call.least[round % 2], now() - start);
        CHECK(cudaDeviceSynchronize());
      }
  }
  unsigned counted = 0;
  CHECK(cudaMemcpy(&counted, total, 4, cudaMemcpyDeviceToHost));
  if (counted != launched) return fprintf(stderr, "%u kernels launched, %u ran\n", launched, counted), 1;
  for (Call &call : calls) printf("tenfold-%s %.3f times\n", call.name, call.least[1] / call.least[0]);
}
