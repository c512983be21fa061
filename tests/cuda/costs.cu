// The clients whose costs tests/rig/costs.py counts from outside, and the bounds that a client can check itself.

#include "support/gpu.h"

static void fill_with_noise(std::vector<unsigned long long> &words, unsigned long long seed) {
  unsigned long long state = seed * 0x9e3779b97f4a7c15ull + 1;
  for (auto &word : words) state ^= state << 13, state ^= state >> 7, state ^= state << 17, word = state;
}

static void expect_on_device(const void *device, const std::vector<unsigned long long> &words) {
  std::vector<unsigned long long> back(words.size());
  download_bytes(back.data(), device, words.size() * 8);
  SAME_BYTES(back.data(), words.data(), words.size() * 8);
}

// Loads a model of 1,728 MiB / argument 0 in tensors of many sizes, and reads it all back.
HELPER(load_model) {
  size_t divisor = atol(check::argument(0));
  int *sum = on_device();
  add(sum, 1, 5);
  EQ(value_at(sum), 5);
  for (size_t layer = 0; layer < 24; layer++)
    for (size_t words : {(size_t)384, (size_t)3072, (3 * MiB + 8) / divisor, (6 * MiB + 40) / divisor}) {
      std::vector<unsigned long long> tensor(words);
      fill_with_noise(tensor, layer * 7919 + words);
      void *device = GET(void *, cudaMalloc(&out, words * 8));
      OK(cudaMemcpy(device, tensor.data(), words * 8, cudaMemcpyHostToDevice));
      expect_on_device(device, tensor);
    }
}

// Uploads argument 0 batches of 4 MiB to one buffer. They are noise, or with argument 1 mostly zeros.
HELPER(stream_batches) {
  std::vector<unsigned long long> batch(MiB / 2);
  void *device = on_device<Byte>(4 * MiB);
  for (int index = 0; index < atoi(check::argument(0)); index++) {
    check::argument(1) ? (void)(batch[index] = index) : fill_with_noise(batch, index);
    OK(cudaMemcpy(device, batch.data(), 4 * MiB, cudaMemcpyHostToDevice));
  }
  expect_on_device(device, batch);
}

// Each of argument 0 steps uploads six inputs from one pinned word, with a wait for each, and uses them in another
// stream.
HELPER(pinned_inputs) {
  int *word = GET(int *, cudaMallocHost(&out, sizeof(int))), *inputs = on_device<int>(6);
  cudaStream_t other = GET(cudaStream_t, cudaStreamCreateWithFlags(&out, cudaStreamNonBlocking));
  for (int step = 0; step < atoi(check::argument(0)); step++) {
    for (int input = 0; input < 6; input++) {
      *word = 10 * step + input;
      OK(cudaMemcpyAsync(inputs + input, word, sizeof(int), cudaMemcpyHostToDevice, cudaStreamPerThread));
      OK(cudaStreamSynchronize(cudaStreamPerThread));
    }
    *word = -1;
    int back[6];
    add_kernel<<<1, 6, 0, other>>>(inputs, 6, 100);
    OK(cudaMemcpyAsync(back, inputs, sizeof back, cudaMemcpyDeviceToHost, other));
    OK(cudaStreamSynchronize(other));
    EACH(6, back[i], 100 + 10 * step + (int)i);
  }
}

// Runs far ahead of the GPU, with no wait, then stands still for its watcher.
HELPER(flood) {
  std::vector<unsigned long long> batch(2 * MiB, 7);
  size_t before = status_bytes("VmRSS");
  int *counter = on_device(), launches = atoi(check::argument(0));
  void *device = on_device<Byte>(16 * MiB);
  for (int launch = 0; launch < launches; launch++) add_kernel<<<1, 1>>>(counter, 1, 1);
  for (int upload = 0; upload < atoi(check::argument(1)); upload++)
    OK(cudaMemcpyAsync(device, batch.data(), 16 * MiB, cudaMemcpyHostToDevice, 0));
  OK(cudaMemcpy(batch.data(), device, 16 * MiB, cudaMemcpyDeviceToHost));
  EACH(batch.size(), batch[i], 7);
  EQ(value_at(counter), launches);
  // Pages of the library's own file do not count.
  TRUE(status_bytes("VmHWM") - status_bytes("RssFile") < before + 64 * MiB);
  if (check::failures()) return;
  printf("%d holding\n", getpid());
  fflush(stdout);
  sleep(300);
}
