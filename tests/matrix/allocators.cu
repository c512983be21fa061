// Uses every allocator of the runtime, and checks that each gives working memory that is counted and comes back.
// It is built with every toolkit of the matrix, so it keeps to what CUDA 11.8 offers.

#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include "../cuda/support/check.h"

#define D(function) ((decltype(&function))dlsym(dlopen("libcuda.so.1", RTLD_NOW), #function))

constexpr size_t SIZE = 128 << 20;
// What the driver may take or give up for itself meanwhile.
constexpr size_t SLACK = 32 << 20;
constexpr int N = 32;

__global__ void fill(int *out, int first) { out[threadIdx.x] = first + threadIdx.x; }

static size_t free_bytes() {
  size_t total;
  OK(cudaDeviceSynchronize());
  return GET(size_t, cudaMemGetInfo(&out, &total));
}

// Writes to the end of the memory with a kernel, and reads it back.
static void use(void *memory, size_t size = SIZE) {
  static int first;
  int *end = (int *)((char *)memory + size) - N, host[N] = {};
  fill<<<1, N>>>(end, ++first);
  OK(cudaGetLastError());
  OK(cudaMemcpy(host, end, sizeof host, cudaMemcpyDefault));
  EACH(N, host[i], first + i);
}

static void use(cudaArray_t array) {
  int sent[4] = {5, 6, 7, 8}, host[4] = {};
  cudaMemcpy3DParms up = {nullptr, {}, {sent, 16, 4, 1}, array, {}, {}, {4, 1, 1}, cudaMemcpyHostToDevice};
  cudaMemcpy3DParms down = {array, {}, {}, nullptr, {}, {host, 16, 4, 1}, {4, 1, 1}, cudaMemcpyDeviceToHost};
  OK(cudaMemcpy3D(&up));
  OK(cudaMemcpy3D(&down));
  EACH(4, host[i], sent[i]);
}

#define COUNTED(allocate, memory, release)       \
  do {                                           \
    size_t before = free_bytes();                \
    if (!OK(allocate)) break;                    \
    use(memory);                                 \
    TRUE(free_bytes() + SIZE <= before + SLACK); \
    OK(release);                                 \
    TRUE(free_bytes() + SLACK >= before);        \
  } while (0)

// CUDA 12 took texture references out of the language.
#if CUDART_VERSION < 12000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#pragma nv_diag_suppress 1215

texture<int> reference;

__global__ void fetch(int *out) { out[threadIdx.x] = tex1Dfetch(reference, threadIdx.x); }

static void use_as_texture(int *memory) {
  // Each launch must read what was bound when it was made.
  for (int part = 1; part <= 2; part++) {
    fill<<<1, N>>>(memory + 1024 * part, part * N);
    OK(cudaBindTexture(nullptr, &reference, memory + 1024 * part, &reference.channelDesc, N * sizeof(int)));
    fetch<<<1, N>>>(memory + (part - 1) * N);
  }
  OK(cudaUnbindTexture(&reference));
  int host[2 * N] = {};
  OK(cudaMemcpy(host, memory, sizeof host, cudaMemcpyDefault));
  EACH(2 * N, host[i], N + i);
}
#else
static void use_as_texture(int *) {}
#endif

static int map_new_memory(CUdeviceptr base) {
  CUmemAllocationProp properties = {
      CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_NONE, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  auto handle = GET(CUmemGenericAllocationHandle, D(cuMemCreate)(&out, SIZE, &properties, 0));
  OK(D(cuMemMap)(base, SIZE, 0, handle, 0));
  OK(D(cuMemRelease)(handle));
  return D(cuMemSetAccess)(base, SIZE, &access, 1);
}

static int allocate_in_graph(void **memory, cudaGraphExec_t *executable) {
  auto stream = GET(cudaStream_t, cudaStreamCreate(&out));
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaMallocAsync(memory, SIZE, stream));
  auto graph = GET(cudaGraph_t, cudaStreamEndCapture(stream, &out));
  OK(cudaGraphInstantiateWithFlags(executable, graph, 0));
  OK(cudaGraphDestroy(graph));
  return cudaGraphLaunch(*executable, stream);
}

static int free_from_graph(void *memory, cudaGraphExec_t executable) {
  OK(cudaFreeAsync(memory, 0));
  OK(cudaGraphExecDestroy(executable));
  OK(cudaDeviceSynchronize());
  return cudaDeviceGraphMemTrim(0);
}

CASE(allocators, "alone") {
  EQ(GET(int, cudaRuntimeGetVersion(&out)), CUDART_VERSION);
  void *memory;
  MUST(cudaMalloc(&memory, SIZE));
  // The first launch loads code, which takes memory too.
  use(memory);
  use_as_texture((int *)memory);
  OK(cudaFree(memory));

  size_t pitch;
  cudaPitchedPtr box;
  COUNTED(cudaMalloc(&memory, SIZE), memory, cudaFree(memory));
  COUNTED(cudaMallocPitch(&memory, &pitch, 8192, SIZE / 8192), memory, cudaFree(memory));
  COUNTED(cudaMalloc3D(&box, {8192, 128, 128}), box.ptr, cudaFree(box.ptr));

  cudaMemPoolProps properties = {cudaMemAllocationTypePinned, cudaMemHandleTypeNone, {cudaMemLocationTypeDevice, 0}};
  auto pool = GET(cudaMemPool_t, cudaMemPoolCreate(&out, &properties));
  COUNTED(cudaMallocAsync(&memory, SIZE, 0), memory, cudaFreeAsync(memory, 0));
  COUNTED(cudaMallocFromPoolAsync(&memory, SIZE, pool, 0), memory, cudaFreeAsync(memory, 0));

  auto base = GET(CUdeviceptr, D(cuMemAddressReserve)(&out, SIZE, 0, 0, 0));
  COUNTED(map_new_memory(base), (void *)base, D(cuMemUnmap)(base, SIZE));
  cudaGraphExec_t executable;
  COUNTED(allocate_in_graph(&memory, &executable), memory, free_from_graph(memory, executable));

  cudaChannelFormatDesc ints = {32, 0, 0, 0, cudaChannelFormatKindSigned};
  cudaArray_t array;
  cudaMipmappedArray_t levels;
  COUNTED(cudaMallocArray(&array, &ints, 8192, 4096), array, cudaFreeArray(array));
  COUNTED(cudaMalloc3DArray(&array, &ints, {512, 512, 128}), array, cudaFreeArray(array));
  COUNTED(cudaMallocMipmappedArray(&levels, &ints, {8192, 4096, 0}, 2),
          GET(cudaArray_t, cudaGetMipmappedArrayLevel(&out, levels, 0)), cudaFreeMipmappedArray(levels));

  // These two need not take device memory.
  constexpr size_t SMALL = 4096;
  if (OK(cudaMallocManaged(&memory, SMALL))) use(memory, SMALL), OK(cudaFree(memory));
  if (OK(cudaMallocHost(&memory, SMALL))) use(memory, SMALL), OK(cudaFreeHost(memory));
}
