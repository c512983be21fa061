// Host functions and stream callbacks: when they run, what they see, and what they hold up.

#include "support/gpu.h"

constexpr int N = 500;
constexpr size_t BYTES = N * sizeof(int);

template <class F> static void on_host(cudaStream_t stream, F body) {
  OK(cudaLaunchHostFunc(stream, [](void *body) { (*(F *)body)(); }, new F(body)));
}

CASE(host_function_sees_earlier_results) {
  int *mapped = pinned(N, cudaHostAllocMapped), *downloaded = pinned(N), *device = on_device(N), calls = 0;
  cudaStream_t stream = new_stream();
  for (int round = 0; round < 3; round++) {
    fill(mapped, N, round, stream);
    fill(device, N, 10 * round, stream);
    OK(cudaMemcpyAsync(downloaded, device, BYTES, cudaMemcpyDeviceToHost, stream));
    on_host(stream, [=, &calls] {
      EACH(N, mapped[i], round + i);
      EACH(N, downloaded[i], 10 * round + i);
      calls++;
    });
  }
  OK(cudaStreamSynchronize(stream));
  EQ(calls, 3);
}

CASE(later_work_sees_what_a_host_function_wrote) {
  int *staging = pinned(N), *mapped = pinned(N, cudaHostAllocMapped), *uploaded = on_device(3 * N),
      *read = on_device(3 * N);
  cudaStream_t stream = new_stream();
  for (int round = 0; round < 3; round++) {
    on_host(stream, [=] {
      sleep_ms(10);
      for (int i = 0; i < N; i++) staging[i] = round * N + i, mapped[i] = -staging[i];
    });
    OK(cudaMemcpyAsync(uploaded + round * N, staging, BYTES, cudaMemcpyHostToDevice, stream));
    copy_by_kernel(read + round * N, mapped, N, stream);
  }
  HOLDS(uploaded, 3 * N, i);
  HOLDS(read, 3 * N, -i);
}

CASE(host_function_holds_only_its_stream) {
  int *staging = pinned(N), *uploaded = on_device(N), *other = on_device(N);
  cudaStream_t held = new_stream(cudaStreamNonBlocking), running = new_stream(cudaStreamNonBlocking);
  Gate gate(held);
  OK(cudaMemcpyAsync(uploaded, staging, BYTES, cudaMemcpyHostToDevice, held));
  Thread worker([&] {
    fill(other, N, 3, running);
    EQ(GET(int, cudaMemcpyAsync(&out, other + 1, sizeof out, cudaMemcpyDeviceToHost, running)), 4);
    FAILS(cudaStreamQuery(held), cudaErrorNotReady);
    // The upload has not begun, so it must carry these.
    for (int i = 0; i < N; i++) staging[i] = 5 * i;
    gate.open();
  });
  OK(cudaStreamSynchronize(held));
  HOLDS(uploaded, N, 5 * i);
}

CASE(callbacks_run_in_order_on_another_thread) {
  static std::vector<long> order;
  static cudaStream_t stream = new_stream();
  pthread_t caller = pthread_self();
  auto callback = [](cudaStream_t given, cudaError_t status, void *number) {
    EQ(given, stream);
    EQ(status, cudaSuccess);
    order.push_back((long)number);
  };
  for (long i = 0; i < 100; i += 2) {
    OK(cudaStreamAddCallback(stream, callback, (void *)i, 0));
    on_host(stream, [=] { TRUE(!pthread_equal(pthread_self(), caller)), order.push_back(i + 1); });
  }
  FAILS(cudaStreamAddCallback(stream, callback, nullptr, 1), cudaErrorInvalidValue);
  FAILS(D(cuLaunchHostFunc)(stream, nullptr, nullptr), CUDA_ERROR_INVALID_VALUE);
  OK(cudaDeviceSynchronize());
  if (EQ(order.size(), 100)) EACH(100, order[i], i);
}

CASE(callback_is_told_of_a_fault) {
  static std::atomic<int> told(-1);
  cudaStream_t stream = new_stream();
  Gate gate(stream);
  fill(nullptr, 1, 0, stream);
  OK(cudaStreamAddCallback(stream, [](cudaStream_t, cudaError_t status, void *) { told = status; }, nullptr, 0));
  gate.open();
  FAILS(cudaStreamSynchronize(stream), cudaErrorIllegalAddress);
  TRUE(eventually([] { return told != -1; }));
  EQ(told.load(), cudaErrorIllegalAddress);
}
