// Promises of Outboard's own, and the clients that tests/rig/product.py watches from outside.

#include "support/gpu.h"

constexpr int N = 32;

// Video interop is not offered.
CASE(unimplemented_call_says_so_once, "outboard") {
  start_driver();
  auto call = (CUresult (*)(CUdevice *, unsigned, void *))driver_symbol("cuVDPAUGetDevice");
  CUdevice device;
  Capture errors(STDERR_FILENO);
  FAILS(call(&device, 0, nullptr), CUDA_ERROR_NOT_SUPPORTED);
  FAILS(call(&device, 0, nullptr), CUDA_ERROR_NOT_SUPPORTED);
  std::string said = errors.finish();
  EQ(count_of(said, "\n"), 1);
  EQ(count_of(said, "cuVDPAUGetDevice"), 1);
  EQ(value_at(on_device()), 0);
}

// Each step allocates, uploads and waits, launches 300 kernels, reads one result and frees.
HELPER(steps) {
  for (int step = 0; step < atoi(check::argument(0)); step++) {
    int input[N], *device;
    for (int i = 0; i < N; i++) input[i] = step + i;
    MUST(cudaMalloc(&device, MiB));
    OK(cudaMemcpyAsync(device, input, sizeof input, cudaMemcpyHostToDevice, 0));
    OK(cudaStreamSynchronize(0));
    OK(cudaMemsetAsync(device + N, 0, 64));
    for (int launch = 0; launch < 300; launch++) add(device, N, 1);
    HOLDS(device, N, step + i + 300);
    OK(cudaFree(device));
  }
}

// Each step creates and destroys things, asks what the client knows, and polls for a download.
HELPER(polled_steps) {
  int *device = on_device(N), *host = pinned(N);
  for (int step = 0; step < atoi(check::argument(0)); step++) {
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event(cudaEventDisableTiming);
    EQ(GET(int, cudaDeviceGetAttribute(&out, cudaDevAttrWarpSize, 0)), 32);
    EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, device)).type, cudaMemoryTypeDevice);
    EQ(GET(cudaStreamCaptureStatus, cudaStreamIsCapturing(stream, &out)), cudaStreamCaptureStatusNone);
    TRUE(GET(cudaFuncAttributes, cudaFuncGetAttributes(&out, fill_kernel)).maxThreadsPerBlock >= N);
    TRUE(GET(int, cudaOccupancyMaxActiveBlocksPerMultiprocessor(&out, fill_kernel, N, 0)) > 0);
    fill(device, N, step, stream);
    OK(cudaMemcpyAsync(host, device, N * sizeof(int), cudaMemcpyDeviceToHost, stream));
    OK(cudaEventRecord(event, stream));
    TRUE(eventually([&] { return cudaEventQuery(event) == cudaSuccess; }));
    EACH(N, host[i], step + i);
    OK(cudaEventDestroy(event));
    OK(cudaStreamDestroy(stream));
  }
}

// Holds 256 MiB until it is killed.
HELPER(hold) {
  constexpr int LONGEST_S = 300;
  on_device<Byte>(256 * MiB);
  if (check::argument(0)) {
    if (fork() == 0) sleep(LONGEST_S), _exit(0);
    EQ(system(("sleep " + std::to_string(LONGEST_S) + " &").c_str()), 0);
  }
  printf("%d holding\n", getpid());
  fflush(stdout);
  sleep(LONGEST_S);
}

static void expect_limit(size_t limit) {
  size_t free, total;
  void *block;
  OK(cudaMemGetInfo(&free, &total));
  TRUE(total <= limit);
  FAILS(cudaMalloc(&block, limit + MiB), cudaErrorMemoryAllocation);
  EQ(value_at(on_device(MiB)), 0);
}

// Keeps the library within reach, and loses every other setting.
HELPER(limited) {
  expect_limit(atol(check::argument(0)));
  const char *search_path = getenv("LD_LIBRARY_PATH");
  std::string setting = std::string("LD_LIBRARY_PATH=") + (search_path ? search_path : "");
  // The home folder is one that does not exist, so the child cannot come upon the developer's saved pool.
  char *env[] = {setting.data(), (char *)"HOME=/nonexistent", nullptr};
  Peer child({"limited_or_without_gpu", check::argument(0)}, env);
}

HELPER(limited_or_without_gpu) {
  if (D(cuInit)(0) == CUDA_SUCCESS) expect_limit(atol(check::argument(0)));
}
