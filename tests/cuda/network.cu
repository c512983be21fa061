// The clients of tests/rig/network.py, which cuts their connections and gives them several servers.

#include "support/gpu.h"

constexpr int N = 256;

// Works in rounds until the file named by its argument exists. A call that is lost or repeated changes a sum.
HELPER(checked_rounds) {
  constexpr size_t MOST_BYTES = 3 * MiB;
  Byte *first = on_device<Byte>(MOST_BYTES), *second = on_device<Byte>(MOST_BYTES);
  Byte *locked = pinned<Byte>(MOST_BYTES);
  int *sums = on_device(N), total = 0, round = 0;
  cudaStream_t stream = new_stream();
  do {
    round++;
    size_t size = 4 * N + round * 1000003ull % (MOST_BYTES - 4 * N);
    std::vector<Byte> bytes = pattern(size, round);
    if (round % 2) {
      MUST(cudaMemcpy(first, bytes.data(), size, cudaMemcpyHostToDevice));
    } else {
      memcpy(locked, bytes.data(), size);
      MUST(cudaMemcpyAsync(first, locked, size, cudaMemcpyHostToDevice, stream));
    }
    for (int launch = 1; launch <= 20; launch++) add(sums, N, launch, stream), total += launch;
    add((int *)first, N, round, stream);
    for (int i = 0; i < N; i++) ((unsigned *)bytes.data())[i] += round;
    MUST(cudaMemcpyAsync(second, first, size, cudaMemcpyDeviceToDevice, stream));
    if (round % 3) {
      SAME_BYTES(download(second, size).data(), bytes.data(), size);
    } else {
      MUST(cudaMemcpyAsync(locked, second, size, cudaMemcpyDeviceToHost, stream));
      MUST(cudaStreamSynchronize(stream));
      SAME_BYTES(locked, bytes.data(), size);
    }
    HOLDS(sums, N, total);
  } while (!check::failures() && access(check::argument(0), F_OK) != 0);
  printf("%d rounds\n", round);
}

// Its two devices are on two servers. It then holds both until the file named by its argument exists.
HELPER(two_servers) {
  constexpr size_t SIZE = 5 * MiB + 3;
  EQ(GET(int, cudaGetDeviceCount(&out)), 2);
  Byte *bytes[2];
  int *values[2];
  cudaStream_t streams[2];
  cudaUUID_t ids[2];
  for (int device = 0; device < 2; device++) {
    MUST(cudaSetDevice(device));
    bytes[device] = on_device<Byte>(SIZE), values[device] = on_device(N), streams[device] = new_stream();
    ids[device] = GET(cudaDeviceProp, cudaGetDeviceProperties(&out, device)).uuid;
    EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, bytes[device])).device, device);
  }
  TRUE(memcmp(&ids[0], &ids[1], sizeof ids[0]) != 0);

  for (int way = 0; way < 4; way++) {
    int from = way % 2, to = 1 - from;
    std::vector<Byte> sent = pattern(SIZE, way + 1);
    MUST(cudaSetDevice(from));
    OK(cudaMemcpy(bytes[from], sent.data(), SIZE, cudaMemcpyHostToDevice));
    if (way < 2)
      OK(cudaMemcpyPeer(bytes[to], to, bytes[from], from, SIZE));
    else
      OK(cudaMemcpy(bytes[to], bytes[from], SIZE, cudaMemcpyDefault));
    OK(cudaDeviceSynchronize());
    MUST(cudaSetDevice(to));
    SAME_BYTES(download(bytes[to], SIZE).data(), sent.data(), SIZE);
  }

  // A sum goes back and forth, ordered only by streams and events.
  for (int step = 1; step <= 10; step++) {
    int from = (step - 1) % 2, to = 1 - from;
    MUST(cudaSetDevice(from));
    add(values[from], N, step, streams[from]);
    OK(cudaMemcpyPeerAsync(values[to], to, values[from], from, N * sizeof(int), streams[from]));
    cudaEvent_t copied = new_event(cudaEventDisableTiming);
    OK(cudaEventRecord(copied, streams[from]));
    OK(cudaStreamWaitEvent(streams[to], copied));
  }
  MUST(cudaSetDevice(0));
  HOLDS(values[0], N, 55);

  printf("%d holding\n", getpid());
  fflush(stdout);
  while (access(check::argument(0), F_OK) != 0) sleep_ms(10);
}

// Its two devices are on two servers. It copies as many MiB as its argument says from one to the other, as rows with
// gaps, and does so again after a move. It reads back only a sample, so that little else passes through this process.
HELPER(large_peer_copies) {
  const size_t rows = atoi(check::argument(0));
  constexpr size_t WIDTH = MiB - 12, PITCH = MiB, SAMPLE = 64;
  Byte *bytes[2];
  for (int device = 0; device < 2; device++) {
    MUST(cudaSetDevice(device));
    bytes[device] = on_device<Byte>(rows * PITCH);
  }
  for (int round = 1; round <= 4; round++) {
    int from = round % 2, to = 1 - from;
    MUST(cudaSetDevice(from));
    for (size_t row = 0; row < rows; row++) OK(cudaMemset(bytes[from] + row * PITCH, 50 * round + row, WIDTH));
    cudaMemcpy3DPeerParms copy = {};
    copy.srcPtr = {bytes[from], PITCH, WIDTH, rows}, copy.srcDevice = from;
    copy.dstPtr = {bytes[to], PITCH, WIDTH, rows}, copy.dstDevice = to;
    copy.extent = {WIDTH, rows, 1};
    OK(cudaMemcpy3DPeer(&copy));
    MUST(cudaSetDevice(to));
    for (size_t row = 0; row < rows; row++) {
      std::vector<Byte> end = download(bytes[to] + (row + 1) * PITCH - SAMPLE, SAMPLE);
      EACH(SAMPLE, end[i], PITCH - SAMPLE + i < WIDTH ? Byte(50 * round + row) : 0);
    }
    if (round == 2) await_move();
  }
}
