// A model of the order that CUDA promises, in vector clocks. The generator asks it whether a call would race with an
// earlier one, and adds a wait only if so. A program therefore relies on every implicit rule that applies to it.
#pragma once

#include <algorithm>
#include <array>

// The first is the legacy stream.
constexpr int STREAMS = 7;
constexpr int LEGACY = 0;

// For each stream, how many of its calls are known to have finished.
struct Clock {
  std::array<int, STREAMS> calls{};

  void join(const Clock &other) {
    for (int stream = 0; stream < STREAMS; stream++) calls[stream] = std::max(calls[stream], other.calls[stream]);
  }

  // A stream in which `needed` is ahead of this clock, or -1.
  int lacks(const Clock &needed) const {
    for (int stream = 0; stream < STREAMS; stream++)
      if (calls[stream] < needed.calls[stream]) return stream;
    return -1;
  }
};

// The calls that have used one buffer.
struct Accesses {
  Clock writes;
  Clock all;

  // What must have finished before another access.
  const Clock &before(bool write) const { return write ? all : writes; }

  void note(const Clock &call, bool write) {
    all.join(call);
    if (write) writes.join(call);
  }
};

struct Order {
  // What the host has waited for.
  Clock host;
  // What has finished once each stream's last call has.
  std::array<Clock, STREAMS> tails;
  // Whether each stream is ordered with the legacy stream.
  std::array<bool, STREAMS> blocking{};

  // What a new call in a stream would follow. With `explicitly`, the legacy stream's rule does not count.
  Clock before_next(int stream, bool explicitly = false) const {
    Clock clock = host;
    clock.join(tails[stream]);
    if (explicitly) return clock;
    if (blocking[stream]) clock.join(tails[LEGACY]);
    for (int other = 0; other < STREAMS; other++)
      if (stream == LEGACY && blocking[other]) clock.join(tails[other]);
    return clock;
  }

  // Adds a call to a stream, and gives what has finished once it has.
  const Clock &queue(int stream) {
    tails[stream] = before_next(stream);
    tails[stream].calls[stream]++;
    return tails[stream];
  }

  // Only in the legacy stream does a wait for an event count as a call.
  void wait_for_event(int stream, const Clock &event) {
    tails[stream].join(event);
    if (stream == LEGACY) queue(stream);
  }

  void wait_for_stream(int stream) { host.join(stream == LEGACY ? before_next(LEGACY) : tails[stream]); }

  void wait_for_all() {
    for (const Clock &tail : tails) host.join(tail);
  }
};
