// The host's side of a conversation with a running kernel, by data and flags.
#pragma once

#include <sched.h>

#include <atomic>
#include <ctime>

#include "gpu.h"

// In each round, fills every so many words of `data` and sets `flags[0]`. The kernel must then negate those words, and
// set `flags[1]`.
inline void ask_and_check(volatile int *flags, volatile int *data, int count, int stride, int rounds) {
  for (int round = 1; round <= rounds; round++) {
    for (int i = 0; i < count; i += stride) data[i] = round + i;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    flags[0] = round;
    // The host does not sleep between its looks, so that it would catch data that is only a little late.
    for (time_t start = time(nullptr); flags[1] != round && time(nullptr) - start < PATIENCE_S;) sched_yield();
    std::atomic_thread_fence(std::memory_order_seq_cst);
    int wrong = 0;
    for (int i = (count - 1) / stride * stride; i >= 0; i -= stride) wrong += data[i] != -(round + i);
    EQ(wrong, 0);
    if (flags[1] != round) break;
  }
  OK(cudaDeviceSynchronize());
  EQ(flags[1], rounds);
}
