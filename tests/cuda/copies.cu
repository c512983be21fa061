// Linear copies and memsets deliver exactly their bytes, and allocation behaves at its edges.

#include "support/gpu.h"

// Sizes on both sides of the places where a transport may change its method.
static const size_t SIZES[] = {1, 3, 255, 4095, 4096, 4097, 65535, 65537, MiB - 1, MiB + 1, 4 * MiB + 3, 9 * MiB + 7};
constexpr size_t ROOM = 10 * MiB;

// Sends each size up, across and down at odd addresses, and checks the bytes on both sides of it too.
static void round_trips(Byte *source, Byte *result) {
  Byte *first = on_device<Byte>(ROOM), *second = on_device<Byte>(ROOM);
  for (size_t size : SIZES) {
    auto bytes = pattern(size, size);
    memcpy(source + 1, bytes.data(), size);
    memset(result, 0xaa, size + 8);
    OK(cudaMemset(second, 0x55, size + 8));
    OK(cudaMemcpy(first + 3, source + 1, size, cudaMemcpyHostToDevice));
    OK(cudaMemcpy(second + 5, first + 3, size, cudaMemcpyDeviceToDevice));
    OK(cudaMemcpy(result + 1, second + 4, size + 2, cudaMemcpyDeviceToHost));
    SAME_BYTES(result + 2, bytes.data(), size);
    TRUE(result[0] == 0xaa && result[1] == 0x55 && result[size + 2] == 0x55 && result[size + 3] == 0xaa);
  }
}

CASE(pageable_of_every_size) { round_trips((Byte *)malloc(ROOM), (Byte *)malloc(ROOM)); }

CASE(pinned_of_every_size) { round_trips(pinned<Byte>(ROOM), pinned<Byte>(ROOM)); }

CASE(hundred_megabytes) {
  constexpr size_t SIZE = 100'000'003;
  auto bytes = pattern(SIZE);
  Byte *device = upload(bytes), *host = pinned<Byte>(SIZE);
  cudaStream_t stream = new_stream();
  OK(cudaMemcpyAsync(host, device, SIZE, cudaMemcpyDeviceToHost, stream));
  OK(cudaStreamSynchronize(stream));
  SAME_BYTES(host, bytes.data(), SIZE);
  host[SIZE / 2] = ++bytes[SIZE / 2];
  OK(cudaMemsetAsync(device, 0, SIZE, stream));
  OK(cudaMemcpyAsync(device, host, SIZE, cudaMemcpyHostToDevice, stream));
  SAME_BYTES(download(device, SIZE).data(), bytes.data(), SIZE);
}

CASE(direction_from_addresses) {
  constexpr size_t SIZE = 5000;
  auto bytes = pattern(SIZE);
  std::vector<Byte> middle(SIZE), end(SIZE);
  Byte *stops[] = {bytes.data(),  on_device<Byte>(SIZE), on_device<Byte>(SIZE), pinned<Byte>(SIZE), pinned<Byte>(SIZE),
                   middle.data(), pinned<Byte>(SIZE),    on_device<Byte>(SIZE), end.data()};
  for (int i = 0; i < 8; i++) OK(cudaMemcpy(stops[i + 1], stops[i], SIZE, cudaMemcpyDefault));
  SAME_BYTES(end.data(), bytes.data(), SIZE);

  auto other = pattern(SIZE, 2);
  stops[0] = other.data();
  cudaStream_t stream = new_stream();
  for (int i = 0; i < 8; i++) OK(D(cuMemcpyAsync)(address(stops[i + 1]), address(stops[i]), SIZE, stream));
  OK(cudaStreamSynchronize(stream));
  SAME_BYTES(end.data(), other.data(), SIZE);
}

CASE(sources_may_change_once_the_call_returns) {
  constexpr int N = 50;
  int *device = on_device(2 * N), *staging = pinned();
  cudaStream_t stream = new_stream();
  for (int i = 0; i < N; i++) {
    int pageable = i;
    OK(cudaMemcpyAsync(device + i, &pageable, sizeof(int), cudaMemcpyHostToDevice, stream));
    *(volatile int *)&pageable = -1;
    *staging = N + i;
    OK(cudaMemcpy(device + N + i, staging, sizeof(int), cudaMemcpyHostToDevice));
    *staging = -1;
  }
  HOLDS(device, 2 * N, i);
  // A download to pageable memory is complete when the call returns, even in its asynchronous form.
  add(device, N, 5, stream);
  EQ(GET(int, cudaMemcpyAsync(&out, device + 2, sizeof out, cudaMemcpyDeviceToHost, stream)), 7);
}

CASE(memsets) {
  constexpr int N = 4096;
  Byte *device = on_device<Byte>(N);
  CUdeviceptr base = address(device);
  cudaStream_t stream = new_stream();
  std::vector<Byte> expected(N);
  auto expect = [&](int at, unsigned value, int width, int count) {
    for (int i = 0; i < count; i++) memcpy(&expected[at + i * width], &value, width);
  };
  OK(cudaMemset(device + 1, 0x1234, 1001)), expect(1, 0x34, 1, 1001);
  OK(D(cuMemsetD8)(base + 7, 9, 3)), expect(7, 9, 1, 3);
  OK(D(cuMemsetD16)(base + 1002, 0xbeef, 101)), expect(1002, 0xbeef, 2, 101);
  OK(D(cuMemsetD32)(base + 1500, 0x01020304, 77)), expect(1500, 0x01020304, 4, 77);
  OK(D(cuMemsetD8Async)(base + 2001, 5, 99, stream)), expect(2001, 5, 1, 99);
  OK(D(cuMemsetD16Async)(base + 2202, 0xa1b2, 33, stream)), expect(2202, 0xa1b2, 2, 33);
  OK(D(cuMemsetD32Async)(base + 4000, 0xc0ffee, 24, stream)), expect(4000, 0xc0ffee, 4, 24);
  FAILS(D(cuMemsetD16)(base + 1, 1, 4), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuMemsetD32)(base + 2, 1, 4), CUDA_ERROR_INVALID_VALUE);
  SAME_BYTES(download(device, N).data(), expected.data(), N);

  Byte *host = pinned<Byte>(N);
  OK(cudaMemsetAsync(host + 1, 7, N - 2, stream));
  OK(cudaStreamSynchronize(stream));
  EACH(N, host[i], i == 0 || i == N - 1 ? 0 : 7);
}

CASE(bad_sizes_and_addresses) {
  int *device = on_device(256), host[512] = {};
  fill(device, 256, 0);
  OK(cudaMemcpy(device, host, 0, cudaMemcpyHostToDevice));
  OK(cudaMemcpy(nullptr, nullptr, 0, cudaMemcpyDeviceToHost));
  OK(cudaMemset(device, 1, 0));
  FAILS(cudaMemcpy(device, host, 1025, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
  FAILS(cudaMemcpy(host, device + 255, 8, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
  FAILS(cudaMemcpyAsync(device + 1, device, 1024, cudaMemcpyDeviceToDevice), cudaErrorInvalidValue);
  FAILS(cudaMemset(device, 1, 1025), cudaErrorInvalidValue);
  FAILS(cudaMemset(host, 1, 4), cudaErrorInvalidValue);
  FAILS(cudaMemcpy(nullptr, host, 4, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
  FAILS(cudaMemcpy(nullptr, device, 4, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
  FAILS(cudaMemcpy(device, nullptr, 4, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
  FAILS(cudaFree(device + 1), cudaErrorInvalidValue);
  FAILS(cudaFree(host), cudaErrorInvalidValue);
  FAILS(cudaFreeHost(host), cudaErrorInvalidValue);
  HOLDS(device, 256, i);
  OK(cudaFree(nullptr));
  OK(cudaFree(device));
  FAILS(cudaFree(device), cudaErrorInvalidValue);
  FAILS(cudaMemcpy(host, device, 4, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);

  CUdeviceptr pointer;
  FAILS(D(cuMemAlloc)(&pointer, 0), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuMemAlloc)(&pointer, 1ul << 44), CUDA_ERROR_OUT_OF_MEMORY);
  FAILS(D(cuMemAlloc)(&pointer, ~0ul), CUDA_ERROR_OUT_OF_MEMORY);
  // Running out of memory is not sticky.
  EQ(value_at(on_device()), 0);
}

CASE(allocations_do_not_overlap) {
  constexpr int N = 120;
  Byte *blocks[N];
  auto size_of = [](int i) { return size_t(1) << i % 23 | i; };
  auto allocate = [&](int i) {
    MUST(cudaMalloc(&blocks[i], size_of(i)));
    EQ(address(blocks[i]) % 256, 0);
    OK(cudaMemset(blocks[i], i, size_of(i)));
  };
  for (int i = 0; i < N; i++) allocate(i);
  for (int i = 0; i < N; i += 3) OK(cudaFree(blocks[i]));
  for (int i = N - 3; i >= 0; i -= 3) allocate(i);
  for (int i = 0; i < N; i++) {
    std::vector<Byte> expected(size_of(i));
    memset(expected.data(), i, size_of(i));
    SAME_BYTES(download(blocks[i], size_of(i)).data(), expected.data(), size_of(i));
  }
}

CASE(free_waits_for_work_on_other_streams) {
  int *source = on_device(64), *result = on_device(64);
  cudaStream_t slow = new_stream(cudaStreamNonBlocking), fast = new_stream(cudaStreamNonBlocking);
  fill(source, 64, 100, slow);
  Gate gate(slow);
  copy_by_kernel(result, source, 64, slow);
  Thread opener([&] { sleep_ms(100), gate.open(); });
  OK(cudaFree(source));
  // This is likely to get the same address.
  MUST(cudaMalloc(&source, 64 * sizeof(int)));
  fill(source, 64, -500, fast);
  OK(cudaDeviceSynchronize());
  HOLDS(result, 64, 100 + i);
}

CASE(free_memory_is_counted_without_drift, "alone") {
  on_device();
  size_t before = free_bytes();
  void *block = GET(void *, cudaMalloc(&out, 256 * MiB));
  TRUE(free_bytes() <= before - 256 * MiB);
  TRUE(free_bytes() >= before - 320 * MiB);
  OK(cudaFree(block));
  for (int i = 0; i < 200; i++) OK(cudaFree(GET(void *, cudaMalloc(&out, (i % 7) * MiB + i + 1))));
  EQ(free_bytes(), before);
}
