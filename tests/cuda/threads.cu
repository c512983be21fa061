// Several threads of one process use CUDA at once.

#include "support/gpu.h"

constexpr int N = 64;

CASE(each_thread_has_its_own_current_context) {
  CUcontext context = start_driver();
  int *device = on_device(N);
  fill(device, N, 0);
  auto push_and_pop = [&] {
    for (int i = 0; i < 100; i++) {
      EQ(GET(CUcontext, D(cuCtxGetCurrent)(&out)), nullptr);
      OK(D(cuCtxPushCurrent)(context));
      OK(D(cuMemFree)(GET(CUdeviceptr, D(cuMemAlloc)(&out, 1000))));
      EQ(GET(CUcontext, D(cuCtxPopCurrent)(&out)), context);
    }
    CUdeviceptr pointer;
    FAILS(D(cuMemAlloc)(&pointer, 1000), CUDA_ERROR_INVALID_CONTEXT);
  };
  Thread first(push_and_pop), second(push_and_pop);
  on_another_thread([&] { HOLDS(device, N, i); });
  EQ(GET(CUcontext, D(cuCtxGetCurrent)(&out)), context);
}

CASE(all_start_at_once) {
  std::atomic<int> next(0);
  auto work = [&] {
    int first = 1000 * next++, *device = on_device(N);
    cudaStream_t stream = new_stream();
    fill(device, N, first, stream);
    for (int round = 1; round <= 20; round++) {
      add(device, N, 1, stream);
      HOLDS(device, N, first + round + i);
    }
  };
  Thread a(work), b(work), c(work), d(work), e(work), f(work);
}

CASE(copies_beside_frees) {
  constexpr size_t SIZE = 8 * MiB;
  Byte *device = on_device<Byte>(SIZE);
  std::atomic<bool> done(false);
  Thread churn([&] {
    for (int i = 0; !done; i++, sleep_ms(1)) OK(cudaFree(GET(void *, cudaMalloc(&out, (i % 5 + 1) * MiB))));
  });
  for (int round = 0; round < 6; round++) {
    auto bytes = pattern(SIZE, round);
    OK(cudaMemcpy(device, bytes.data(), SIZE, cudaMemcpyHostToDevice));
    SAME_BYTES(download(device, SIZE).data(), bytes.data(), SIZE);
  }
  done = true;
}

CASE(polling_beside_event_churn) {
  int *counters = on_device(2);
  {
    Thread poller([&] {
      cudaStream_t stream = new_stream();
      cudaEvent_t event = new_event();
      for (int i = 0; i < 50; i++) {
        add(counters, 1, 1, stream);
        OK(cudaEventRecord(event, stream));
        cudaError_t status;
        eventually([&] { return (status = cudaEventQuery(event)) != cudaErrorNotReady; });
        OK(status);
      }
    });
    cudaStream_t stream = new_stream();
    for (int i = 0; i < 500; i++) {
      cudaEvent_t event = new_event(i % 2 ? cudaEventDisableTiming : 0);
      add(counters + 1, 1, 1, stream);
      OK(cudaEventRecord(event, stream));
      OK(cudaEventDestroy(event));
    }
  }
  HOLDS(counters, 2, i ? 500 : 50);
}

// The long kernel ends only after the short work has returned, so a call that waits behind another cannot pass.
CASE(short_work_overtakes_a_waiting_thread) {
  int *words = on_device(3), *started = words, *flag = words + 1, *seen = words + 2, *device = on_device(N);
  cudaStream_t slow = new_stream(cudaStreamNonBlocking), fast = new_stream(cudaStreamNonBlocking);
  auto read = [&](int *word) {
    return GET(int, cudaMemcpyAsync(&out, word, sizeof out, cudaMemcpyDeviceToHost, fast));
  };
  load_kernels();
  await_kernel<<<1, 1, 0, slow>>>(started, flag, seen);
  Thread waiter([&] {
    OK(cudaStreamSynchronize(slow));
    EQ(value_at(seen), 8);
  });
  TRUE(eventually([&] { return read(started) == 1; }));
  sleep_ms(20);
  fill(device, N, 40, fast);
  OK(cudaStreamSynchronize(fast));
  EQ(read(device + 2), 42);
  fill(flag, 1, 8, fast);
}

CASE(hand_over_on_one_stream) {
  constexpr int ROUNDS = 100;
  int *device = on_device(N);
  cudaStream_t stream = new_stream(cudaStreamNonBlocking);
  std::atomic<int> launched(0), checked(0);
  auto spin_until = [](std::atomic<int> &counter, int value) {
    while (counter < value) sched_yield();
  };
  Thread reader([&] {
    for (int round = 1; round <= ROUNDS; checked = round++) {
      spin_until(launched, round);
      EQ(GET(int, cudaMemcpyAsync(&out, device + N - 1, sizeof out, cudaMemcpyDeviceToHost, stream)), round + N - 1);
    }
  });
  for (int round = 1; round <= ROUNDS; round++) {
    fill(device, N, round, stream);
    launched = round;
    spin_until(checked, round);
  }
}

CASE(work_outlives_its_thread) {
  int *device = on_device(N);
  for (int round = 0; round < 20; round++)
    on_another_thread([&] { add(device, N, 1, round % 2 ? cudaStreamPerThread : 0); });
  OK(cudaDeviceSynchronize());
  HOLDS(device, N, 20);
}
