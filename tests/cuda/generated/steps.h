// The work that streams and graphs do. A step can be queued, and can be applied to the buffers' expected words.
#pragma once

#include <functional>
#include <random>

#include "buffers.h"

// The standard fixes this engine's output, so a seed gives the same program everywhere.
class Dice {
 public:
  explicit Dice(unsigned seed) : engine(seed) {}
  Word word() { return engine(); }
  int below(int bound) { return engine() % bound; }
  bool one_in(int count) { return below(count) == 0; }

 private:
  std::mt19937 engine;
};

// The simulator interprets kernels, so each works on few words.
constexpr int KERNEL_WORDS = 32;

__host__ __device__ inline Word mixed(Word old, Word other, Word salt) { return old * 31 + other + salt; }

// A delay before the first access gives a call that is wrongly ordered the time to overtake.
__global__ void mix_kernel(Word *to, const Word *from, Word salt, int delay_us) {
  for (int waited = 0; waited < delay_us; waited += 100) __nanosleep(100000);
  to[threadIdx.x] = mixed(to[threadIdx.x], from[threadIdx.x], salt);
}

struct Step {
  std::string name;
  Buffer *to = nullptr;
  Buffer *from = nullptr;
  std::function<void(cudaStream_t)> queue;
  std::function<void()> apply;
  bool is_copy = false;
  // Whether CUDA lets the call wait for its stream.
  bool may_block = false;
  // Whether CUDA lets the call read its source before its stream gets there.
  bool reads_at_call = false;
};

inline Step kernel_step(Dice &dice, Buffer *to, Buffer *from) {
  int to_at = dice.below(to->words() - KERNEL_WORDS);
  int from_at = dice.below(from->words() - KERNEL_WORDS);
  Word salt = dice.word();
  int delay_us = dice.one_in(3) ? 300 : 0;
  Step step{"kernel", to, from};
  step.queue = [=](cudaStream_t stream) {
    mix_kernel<<<1, KERNEL_WORDS, 0, stream>>>(to->for_kernels + to_at, from->for_kernels + from_at, salt, delay_us);
    OK(cudaGetLastError());
  };
  step.apply = [=] {
    for (int i = 0; i < KERNEL_WORDS; i++)
      to->expected[to_at + i] = mixed(to->expected[to_at + i], from->expected[from_at + i], salt);
  };
  return step;
}

// With `blocking`, the step is for the legacy stream, and uses the calls without `Async`.
inline Step copy_step(Dice &dice, Buffer *to, Buffer *from, bool blocking) {
  int most = std::min(to->words(), from->words());
  int count = dice.one_in(3) ? most : 1 + dice.below(most);
  int to_at = dice.below(to->words() - count + 1);
  int from_at = dice.below(from->words() - count + 1);
  size_t bytes = count * sizeof(Word);
  Step step{blocking ? "blocking copy" : "copy", to, from};
  step.queue = [=](cudaStream_t stream) {
    cudaMemcpy3DParms shaped = {};
    shaped.srcArray = from->array;
    shaped.dstArray = to->array;
    if (from->array) shaped.srcPos.x = from_at;
    if (to->array) shaped.dstPos.x = to_at;
    if (!from->array) shaped.srcPtr = {from->address + from_at, bytes, bytes, 1};
    if (!to->array) shaped.dstPtr = {to->address + to_at, bytes, bytes, 1};
    shaped.extent = {size_t(count), 1, 1};
    shaped.kind = cudaMemcpyDefault;
    if (to->array || from->array)
      OK(blocking ? cudaMemcpy3D(&shaped) : cudaMemcpy3DAsync(&shaped, stream));
    else if (blocking)
      OK(cudaMemcpy(shaped.dstPtr.ptr, shaped.srcPtr.ptr, bytes, cudaMemcpyDefault));
    else
      OK(cudaMemcpyAsync(shaped.dstPtr.ptr, shaped.srcPtr.ptr, bytes, cudaMemcpyDefault, stream));
  };
  step.apply = [=] { std::copy_n(&from->expected[from_at], count, &to->expected[to_at]); };
  step.is_copy = true;
  step.reads_at_call = from->kind == Kind::Pageable;
  step.may_block = blocking || step.reads_at_call || to->kind == Kind::Pageable || (to->is_host() && from->is_host());
  return step;
}

inline Step memset_step(Dice &dice, Buffer *to) {
  int count = 1 + dice.below(to->words());
  int at = dice.below(to->words() - count + 1);
  Word value = dice.word();
  Step step{"memset", to};
  step.queue = [=](cudaStream_t stream) {
    OK(D(cuMemsetD32Async)(address(to->for_kernels + at), value, count, stream));
  };
  step.apply = [=] { std::fill_n(&to->expected[at], count, value); };
  return step;
}

inline Step write_value_step(Dice &dice, Buffer *to) {
  int at = dice.below(to->words());
  Word value = dice.word();
  Step step{"value write", to};
  step.queue = [=](cudaStream_t stream) {
    OK(D(cuStreamWriteValue32)(stream, address(to->for_kernels + at), value, 0));
  };
  step.apply = [=] { to->expected[at] = value; };
  return step;
}

inline Step host_function_step(Dice &dice, Buffer *to, Buffer *from) {
  struct Job {
    Word *to, *from, salt;
  };
  int to_at = dice.below(to->words());
  int from_at = dice.below(from->words());
  Word salt = dice.word();
  Step step{"host function", to, from};
  step.queue = [=](cudaStream_t stream) {
    auto run = [](void *argument) {
      Job *job = (Job *)argument;
      *job->to = mixed(*job->to, *job->from, job->salt);
    };
    // Never freed, as a graph may run it again.
    OK(cudaLaunchHostFunc(stream, run, new Job{to->address + to_at, from->address + from_at, salt}));
  };
  step.apply = [=] { to->expected[to_at] = mixed(to->expected[to_at], from->expected[from_at], salt); };
  return step;
}

// Computes through memory that is allocated and freed in the stream's order.
inline Step scratch_step(Dice &dice, Buffer *to, Buffer *from) {
  size_t scratch_bytes = dice.one_in(4) ? 3 * MiB : 4096;
  Word fill = dice.word();
  Word salt = dice.word();
  Step step{"scratch", to, from};
  step.queue = [=](cudaStream_t stream) {
    Word *scratch;
    MUST(cudaMallocAsync(&scratch, scratch_bytes, stream));
    Word *last = scratch + scratch_bytes / sizeof(Word) - KERNEL_WORDS;
    OK(D(cuMemsetD32Async)(address(last), fill, KERNEL_WORDS, stream));
    mix_kernel<<<1, KERNEL_WORDS, 0, stream>>>(last, from->for_kernels, salt, 0);
    mix_kernel<<<1, KERNEL_WORDS, 0, stream>>>(to->for_kernels, last, salt, 200);
    OK(cudaFreeAsync(scratch, stream));
  };
  step.apply = [=] {
    for (int i = 0; i < KERNEL_WORDS; i++)
      to->expected[i] = mixed(to->expected[i], mixed(fill, from->expected[i], salt), salt);
  };
  return step;
}

// Some step that reads `from` and writes `to`, which differ.
inline Step any_step(Dice &dice, Buffer *to, Buffer *from) {
  bool for_kernels = to->for_kernels && from->for_kernels;
  bool takes_values = to->kind == Kind::Device || to->kind == Kind::Pinned;
  for (;;) {
    int choice = dice.below(12);
    if (choice < 4 && for_kernels) return kernel_step(dice, to, from);
    if (choice == 4 && for_kernels) return scratch_step(dice, to, from);
    if (choice == 5 && to->for_kernels) return memset_step(dice, to);
    if (choice == 6 && takes_values) return write_value_step(dice, to);
    if (choice == 7 && to->host_can_use() && from->host_can_use()) return host_function_step(dice, to, from);
    if (choice > 8) return copy_step(dice, to, from, false);
  }
}
