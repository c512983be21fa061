// Promises of Outboard's own, and the clients that tests/rig/product.py watches from outside.

#include <sys/mman.h>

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

CASE(unknown_private_table_and_slot_are_named, "outboard OUTBOARD_LOG=debug") {
  start_driver();
  CUuuid invented = {{0x11, 0x22, 0x33, 0x44, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}};
  // The table of context and stream ids, of whose slots NVIDIA's libraries use three.
  const Byte IDS[] = {0x21, 0x31, 0x8c, 0x60, 0x97, 0x14, 0x32, 0x48, 0x8c, 0xa6, 0x41, 0xff, 0x73, 0x24, 0xc8, 0xf2};
  const void *table;
  Capture errors(STDERR_FILENO);
  TRUE(D(cuGetExportTable)(&table, &invented) != CUDA_SUCCESS);
  MUST(D(cuGetExportTable)(&table, (const CUuuid *)IDS));
  FAILS(((CUresult(*const *)())table)[77](), CUDA_ERROR_NOT_SUPPORTED);
  std::string said = errors.finish();
  TRUE(count_of(said, "11223344"));
  TRUE(count_of(said, "21318c60") && count_of(said, "77"));
}

// Its kernels would poll mirrors of their own, and wait for each other for ever.
CASE(nccl_without_peer_access_is_refused, "outboard") {
  start_driver();
  char path[] = "/dev/shm/nccl-XXXXXX";
  int file = mkstemp(path);
  unlink(path);
  EQ(ftruncate(file, 4096), 0);
  void *channel = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  Capture errors(STDERR_FILENO);
  FAILS(cudaHostRegister(channel, 4096, cudaHostRegisterMapped), cudaErrorNotSupported);
  EQ(count_of(errors.finish(), "NCCL cannot connect"), 1);
}

CASE(log_is_empty_and_nothing_is_atomic_with_the_host, "outboard") {
  start_driver();
  CUlogIterator position = GET(CUlogIterator, D(cuLogsCurrent)(&out, 0));
  char text[8] = "stale";
  size_t size = sizeof text;
  OK(D(cuLogsDumpToMemory)(&position, text, &size, 0));
  SAME_TEXT(text, "");
  CUatomicOperation operation = CU_ATOMIC_OPERATION_INTEGER_ADD;
  EQ(GET(unsigned, D(cuDeviceGetHostAtomicCapabilities)(&out, &operation, 1, 0)), 0);
}

CASE(hints_and_profiler_switches_keep_data) {
  start_driver();
  for (const char *name : {"cuProfilerStart", "cuProfilerStop"}) OK(((CUresult (*)())driver_symbol(name))());
  int *managed = GET(int *, cudaMallocManaged(&out, MiB));
  cudaStream_t stream = new_stream();
  CUdeviceptr start = address(managed);
  size_t size = MiB, first = 0;
  CUmemLocation gpu = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  OK(D(cuMemDiscardBatchAsync)(&start, &size, 1, 0, stream));
  OK(D(cuMemDiscardAndPrefetchBatchAsync)(&start, &size, 1, &gpu, &first, 1, 0, stream));
  fill(managed, N, 3, stream);
  OK(D(cuMemPrefetchBatchAsync)(&start, &size, 1, &gpu, &first, 1, 0, stream));
  OK(cudaStreamSynchronize(stream));
  EACH(N, managed[i], 3 + i);
}

HELPER(cannot_start) {
  void *block;
  CUresult status = D(cuInit)(0);
  TRUE(status != CUDA_SUCCESS);
  TRUE(GET(const char *, D(cuGetErrorString)(status, &out)));
  TRUE(cudaMalloc(&block, 16) != cudaSuccess);
}

// As the children of Python's multiprocessing do.
HELPER(ends_abruptly) {
  EQ(value_at(on_device(N)), 0);
  _exit(0);
}

HELPER(too_new) { FAILS(cudaFree(nullptr), cudaErrorInsufficientDriver); }

// Works until its worker goes away, and must then get errors.
HELPER(outlive_worker) {
  int *device = on_device(N), host;
  printf("%d holding\n", getpid());
  fflush(stdout);
  auto step = [&] {
    add_kernel<<<1, N>>>(device, N, 1);
    return cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost);
  };
  for (int done = 1; step() == cudaSuccess; done++, sleep_ms(5)) EQ(host, done);
  TRUE(cudaDeviceSynchronize() != cudaSuccess);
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
