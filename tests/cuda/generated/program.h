// One generated program. Each move picks a call, adds the waits without which it would race, makes it, and applies it
// to the model. No choice depends on what the driver answers, so a seed makes the same calls on every driver.
#pragma once

#include <list>
#include <memory>

#include "refusals.h"

// Holds a stream with a host function. A call that waits for that stream makes the function give up.
struct Hold {
  std::atomic<bool> released{false};
  std::atomic<bool> gave_up{false};

  explicit Hold(cudaStream_t stream) {
    auto wait = [](void *self) {
      Hold *hold = (Hold *)self;
      for (double deadline = now_s() + PATIENCE_S / 2; !hold->released && !hold->gave_up; usleep(100))
        hold->gave_up = now_s() > deadline;
    };
    OK(cudaLaunchHostFunc(stream, wait, this));
  }
};

struct Graph {
  std::vector<Step> steps;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t exec = nullptr;

  bool uses(const Buffer *buffer) const {
    return std::any_of(steps.begin(), steps.end(),
                       [&](auto &step) { return step.to == buffer || step.from == buffer; });
  }
};

class Program {
 public:
  // The calls so far, a line each, for a report of a failure.
  std::string log;

  Program(unsigned seed, Subjects &subjects) : dice(seed), subjects(subjects) {
    streams[LEGACY] = cudaStreamLegacy;
    streams[PER_THREAD] = cudaStreamPerThread;
    order.blocking[PER_THREAD] = true;
    for (int stream = FIRST_CREATED; stream < STREAMS; stream++) {
      order.blocking[stream] = dice.one_in(2);
      create_stream(stream);
    }
    for (cudaEvent_t &event : events) event = new_event(dice.one_in(2) ? cudaEventDisableTiming : 0);
  }

  void run(int moves) {
    while (buffers.size() < MIN_BUFFERS) add_buffer();
    for (int failures = check::failures(); moves > 0 && check::failures() == failures; moves--) move();
    for (Buffer &buffer : buffers) verify(&buffer);
    wait_for_all();
    while (!buffers.empty()) remove_buffer(&buffers.front());
    for (cudaEvent_t event : events) OK(cudaEventDestroy(event));
    for (int stream = FIRST_CREATED; stream < STREAMS; stream++) OK(cudaStreamDestroy(streams[stream]));
    OK(cudaDeviceSynchronize());
  }

 private:
  static constexpr int PER_THREAD = 1, FIRST_CREATED = 2;
  static constexpr size_t MIN_BUFFERS = 6, MAX_BUFFERS = 12;

  Dice dice;
  Subjects &subjects;
  Order order;
  cudaStream_t streams[STREAMS];
  cudaEvent_t events[3];
  std::list<Buffer> buffers;
  int buffers_made = 0;
  std::list<Graph> graphs;
  // Kept to the end, as each is read by its host function.
  std::list<Hold> holds;

  void move() {
    int choice = dice.below(100);
    if (choice < 48) return queue_step();
    if (choice < 53) return blocking_copy();
    if (choice < 59) return verify(any_buffer());
    if (choice < 63) return write_on_host(any_buffer());
    if (choice < 71) return refuse();
    if (choice < 75) return hold_stream();
    if (choice < 80) return capture_graph();
    if (choice < 89) return launch_graph();
    if (choice < 90) return spoil_capture();
    if (choice < 94) return add_buffer();
    if (choice < 97) return buffers.size() > MIN_BUFFERS ? remove_buffer(any_buffer()) : destroy_graph();
    if (choice < 99) return replace_stream();
    work_in_parallel();
  }

  void note(const std::string &what, int stream, const Buffer *to = nullptr, const Buffer *from = nullptr) {
    log += "  " + what + (from ? " from " + from->name() : "") + (to ? " on " + to->name() : "");
    if (stream >= 0) log += ", stream " + std::to_string(stream) + (order.blocking[stream] ? " (blocking)" : "");
    log += "\n";
  }

  Buffer *any_buffer() { return &*std::next(buffers.begin(), dice.below(buffers.size())); }

  Buffer *other_than(const Buffer *buffer) {
    for (;;)
      if (Buffer *other = any_buffer(); other != buffer) return other;
  }

  int any_stream() { return dice.one_in(4) ? LEGACY : dice.below(STREAMS); }
  int created_stream() { return FIRST_CREATED + dice.below(STREAMS - FIRST_CREATED); }
  void create_stream(int stream) { streams[stream] = new_stream(order.blocking[stream] ? 0 : cudaStreamNonBlocking); }

  // ---- Waiting ----

  bool is_held() const { return !holds.empty() && !holds.back().released; }

  void hold_stream() {
    if (is_held()) return release_hold();
    int stream = any_stream();
    note("hold", stream);
    holds.emplace_back(streams[stream]);
    order.queue(stream);
  }

  // Comes before every call that CUDA allows to wait.
  void release_hold() {
    if (!is_held()) return;
    note("release", -1);
    holds.back().released = true;
    bool a_call_waited_for_the_held_stream = holds.back().gave_up;
    EQ(a_call_waited_for_the_held_stream, false);
  }

  void wait_for_all() {
    release_hold();
    note("wait for the device", -1);
    OK(cudaDeviceSynchronize());
    order.wait_for_all();
  }

  cudaEvent_t record(int stream) {
    cudaEvent_t event = events[dice.below(std::size(events))];
    OK(cudaEventRecord(event, streams[stream]));
    order.queue(stream);
    return event;
  }

  template <class F> void poll(F query) {
    cudaError_t state;
    while ((state = query()) == cudaErrorNotReady) usleep(50);
    OK(state);
  }

  void wait_for_stream(int stream) {
    release_hold();
    int way = dice.below(4);
    note(std::array{"wait", "poll", "wait for an event", "poll an event"}[way], stream);
    cudaEvent_t event = way >= 2 ? record(stream) : nullptr;
    if (way == 0) OK(cudaStreamSynchronize(streams[stream]));
    if (way == 1) poll([&] { return cudaStreamQuery(streams[stream]); });
    if (way == 2) OK(cudaEventSynchronize(event));
    if (way == 3) poll([&] { return cudaEventQuery(event); });
    order.wait_for_stream(stream);
  }

  void make_host_follow(const Clock &needed) {
    for (int behind; (behind = order.host.lacks(needed)) >= 0;)
      dice.one_in(8) ? wait_for_all() : wait_for_stream(behind);
  }

  void make_stream_follow(int stream, const Clock &needed, bool explicitly = false) {
    for (int behind; (behind = order.before_next(stream, explicitly).lacks(needed)) >= 0;) {
      if (!is_held() && dice.one_in(5)) {
        wait_for_stream(behind);
        continue;
      }
      note("wait for an event of stream " + std::to_string(behind), stream);
      OK(cudaStreamWaitEvent(streams[stream], record(behind)));
      order.wait_for_event(stream, order.tails[behind]);
    }
  }

  // ---- Work in streams ----

  void prepare(const Step &step, int stream) {
    make_stream_follow(stream, step.to->accesses.before(true));
    if (step.from) make_stream_follow(stream, step.from->accesses.before(false));
  }

  static void finish(const Step &step, const Clock &call) {
    step.apply();
    step.to->accesses.note(call, true);
    if (step.from) step.from->accesses.note(call, false);
  }

  void queue(const Step &step, int stream) {
    if (step.reads_at_call) make_host_follow(step.from->accesses.before(false));
    // Driver 580 may read the pinned source of a copy at the call, if only the legacy stream's rule orders the copy.
    if (step.is_copy && step.from->is_host()) make_stream_follow(stream, step.from->accesses.before(false), true);
    prepare(step, stream);
    if (step.may_block) release_hold();
    bool elsewhere = stream != PER_THREAD && dice.one_in(6);
    note(step.name + (elsewhere ? " by another thread" : ""), stream, step.to, step.from);
    auto call = [&] {
      OK(cudaSetDevice(0));
      step.queue(streams[stream]);
    };
    elsewhere ? on_another_thread(call) : call();
    finish(step, order.queue(stream));
  }

  void queue_step() {
    Buffer *to = any_buffer();
    Buffer *from = other_than(to);
    Step step = any_step(dice, to, from);
    queue(step, any_stream());
  }

  void blocking_copy() {
    Buffer *to = any_buffer();
    Buffer *from = other_than(to);
    queue(copy_step(dice, to, from, true), LEGACY);
    if (to->is_host()) order.wait_for_stream(LEGACY);
  }

  void refuse() {
    int stream = any_stream();
    note("refused call", stream);
    make_refused_call(dice, subjects, streams[stream]);
  }

  // The old stream's work goes on. The new one waits for it, so that the model can count them as one.
  void replace_stream() {
    int stream = created_stream();
    note("replace", stream);
    cudaEvent_t end = record(stream);
    OK(cudaStreamDestroy(streams[stream]));
    create_stream(stream);
    OK(cudaStreamWaitEvent(streams[stream], end));
  }

  // Threads that run at once, each on two buffers and a stream of its own.
  void work_in_parallel() {
    wait_for_all();
    note("threads in parallel", -1);
    std::list<Thread<std::function<void()>>> threads;
    auto next = buffers.begin();
    for (int count = 0; count < 3; count++) {
      Buffer *first = &*next++;
      Buffer *second = &*next++;
      threads.emplace_back([first, second, seed = dice.word()] {
        Dice own(seed);
        OK(cudaSetDevice(0));
        for (int done = 0; done < 6; done++) {
          Step step = own.one_in(2) ? any_step(own, first, second) : any_step(own, second, first);
          if (step.reads_at_call) OK(cudaStreamSynchronize(cudaStreamPerThread));
          step.queue(cudaStreamPerThread);
          step.apply();
        }
        OK(cudaStreamSynchronize(cudaStreamPerThread));
      });
    }
  }

  // ---- Buffers ----

  void add_buffer() {
    Kind kind = dice.one_in(4) ? Kind::Device : Kind(dice.below(KINDS));
    bool is_variable = kind == Kind::Variable || kind == Kind::ManagedVariable;
    bool exists = std::any_of(buffers.begin(), buffers.end(), [&](auto &buffer) { return buffer.kind == kind; });
    if (buffers.size() == MAX_BUFFERS || (is_variable && exists)) return;
    // The sizes lie on both sides of those at which copies and mirrors change their ways.
    int words = dice.one_in(20) ? 300000 : dice.one_in(4) ? 20000 : 40 + dice.below(1000);
    if (kind == Kind::Managed && dice.one_in(2)) words = 17000 + dice.below(200000);
    if (kind == Kind::Pinned && dice.one_in(6)) words = 1100000;
    if (is_variable || kind == Kind::Array) words = VARIABLE_WORDS;
    Buffer &buffer = buffers.emplace_back(Buffer{kind, ++buffers_made});
    buffer.expected.resize(words);
    int stream = any_stream();
    if (kind != Kind::Pool) release_hold();
    note("allocate", stream, &buffer);
    allocate(buffer, streams[stream]);
    if (buffer.host_can_use()) return write_on_host(&buffer);
    if (kind == Kind::Array)
      OK(cudaMemcpy2DToArrayAsync(buffer.array, 0, 0, buffer.expected.data(), buffer.bytes(), buffer.bytes(), 1,
                                  cudaMemcpyHostToDevice, streams[stream]));
    else
      OK(cudaMemsetAsync(buffer.address, 0, buffer.bytes(), streams[stream]));
    buffer.accesses.note(order.queue(stream), true);
  }

  void remove_buffer(Buffer *buffer) {
    graphs.remove_if([&](Graph &graph) { return graph.uses(buffer) && destroy(graph); });
    int stream = any_stream();
    if (buffer->kind == Kind::Pool && !dice.one_in(4)) {
      make_stream_follow(stream, buffer->accesses.all);
      note("free in order", stream, buffer);
      OK(cudaFreeAsync(buffer->address, streams[stream]));
      order.queue(stream);
    } else {
      // Programs count on cudaFree to wait for the device.
      if (buffer->kind == Kind::Device)
        order.wait_for_all();
      else
        make_host_follow(buffer->accesses.all);
      if (buffer->kind != Kind::Pool) release_hold();
      note("free", -1, buffer);
      release(*buffer);
    }
    buffers.remove_if([&](Buffer &other) { return &other == buffer; });
  }

  // Moves a part of managed memory, which must change nothing that the program can see.
  void hint(Buffer *buffer) {
    cudaMemLocation location = {dice.one_in(2) ? cudaMemLocationTypeDevice : cudaMemLocationTypeHost, 0};
    int count = 1 + dice.below(buffer->words());
    Word *start = buffer->address + dice.below(buffer->words() - count + 1);
    release_hold();
    if (dice.one_in(2)) {
      note("advise", -1, buffer);
      OK(cudaMemAdvise(start, count * sizeof(Word), cudaMemAdviseSetPreferredLocation, location));
      return;
    }
    int stream = any_stream();
    note("prefetch", stream, buffer);
    OK(cudaMemPrefetchAsync(start, count * sizeof(Word), location, 0, streams[stream]));
    order.queue(stream);
  }

  void write_on_host(Buffer *buffer) {
    if (!buffer->host_can_use()) return;
    make_host_follow(buffer->accesses.all);
    note("write on the host", -1, buffer);
    Word first = dice.word();
    for (int i = 0; i < buffer->words(); i++) buffer->address[i] = buffer->expected[i] = first + i;
  }

  void verify(Buffer *buffer) {
    std::vector<Word> found(buffer->words());
    if (buffer->kind == Kind::Managed && dice.one_in(3)) hint(buffer);
    if (buffer->host_can_use()) {
      make_host_follow(buffer->accesses.writes);
      std::copy_n(buffer->address, found.size(), found.data());
    } else {
      int stream = any_stream();
      make_stream_follow(stream, buffer->accesses.writes);
      release_hold();
      size_t bytes = buffer->bytes();
      if (buffer->array)
        OK(cudaMemcpy2DFromArrayAsync(found.data(), bytes, buffer->array, 0, 0, bytes, 1, cudaMemcpyDeviceToHost,
                                      streams[stream]));
      else
        OK(cudaMemcpyAsync(found.data(), buffer->address, bytes, cudaMemcpyDefault, streams[stream]));
      order.queue(stream);
      wait_for_stream(stream);
    }
    note(found == buffer->expected ? "verify" : "WRONG DATA", -1, buffer);
    if (found != buffer->expected) EACH(found.size(), found[i], buffer->expected[i]);
  }

  // ---- Graphs ----

  void capture_steps(Graph &graph, int stream, Buffer *first, Buffer *second) {
    for (int count = 1 + dice.below(3); count > 0; count--) {
      Step step = dice.one_in(2) ? any_step(dice, first, second) : any_step(dice, second, first);
      // In a graph, driver 580 gave wrong data for copies between pageable memory and arrays or managed memory.
      auto ends_are = [&](Kind kind) { return step.is_copy && (first->kind == kind || second->kind == kind); };
      if (ends_are(Kind::Pageable) && !ends_are(Kind::Device) && !ends_are(Kind::Pool)) continue;
      note("  " + step.name, stream, step.to, step.from);
      step.queue(streams[stream]);
      graph.steps.push_back(step);
    }
  }

  // One branch, or two that nothing orders: in two streams, or in one whose dependencies are reset.
  void capture_graph() {
    std::vector<Buffer *> chosen;
    while (chosen.size() < 4)
      if (Buffer *buffer = any_buffer(); !std::count(chosen.begin(), chosen.end(), buffer)) chosen.push_back(buffer);
    int origin = dice.one_in(6) ? PER_THREAD : created_stream();
    int side = created_stream();
    int shape = dice.below(3);
    Graph &graph = graphs.emplace_back();
    note("capture", origin);
    OK(cudaStreamBeginCapture(streams[origin], cudaStreamCaptureMode(dice.below(3))));
    cudaEvent_t link = new_event(cudaEventDisableTiming);
    bool forks = shape == 1 && side != origin;
    if (forks) {
      OK(cudaEventRecord(link, streams[origin]));
      OK(cudaStreamWaitEvent(streams[side], link));
    }
    capture_steps(graph, origin, chosen[0], chosen[1]);
    if (forks) {
      capture_steps(graph, side, chosen[2], chosen[3]);
      OK(cudaEventRecord(link, streams[side]));
      OK(cudaStreamWaitEvent(streams[origin], link));
    } else if (shape == 2) {
      OK(cudaEventRecord(link, streams[origin]));
      OK(cudaStreamUpdateCaptureDependencies(streams[origin], nullptr, nullptr, 0, cudaStreamSetCaptureDependencies));
      capture_steps(graph, origin, chosen[2], chosen[3]);
      OK(cudaStreamWaitEvent(streams[origin], link));
    }
    MUST(cudaStreamEndCapture(streams[origin], &graph.graph));
    OK(cudaEventDestroy(link));
  }

  void spoil_capture() {
    int stream = created_stream();
    cudaGraph_t graph;
    note("spoilt capture", stream);
    OK(cudaStreamBeginCapture(streams[stream], cudaStreamCaptureModeThreadLocal));
    OK(cudaMemsetAsync(subjects.device, 1, 4, streams[stream]));
    FAILS(cudaStreamSynchronize(streams[stream]), cudaErrorStreamCaptureUnsupported);
    FAILS(cudaMemsetAsync(subjects.device, 1, 4, streams[stream]), cudaErrorStreamCaptureInvalidated);
    FAILS(cudaStreamEndCapture(streams[stream], &graph), cudaErrorStreamCaptureInvalidated);
  }

  void launch_graph() {
    if (graphs.empty()) return;
    Graph &graph = *std::next(graphs.begin(), dice.below(graphs.size()));
    int stream = any_stream();
    auto is_plain = [](const Step &step) { return step.name == "kernel" || step.name == "memset"; };
    if (!graph.exec || !std::all_of(graph.steps.begin(), graph.steps.end(), is_plain)) release_hold();
    if (!graph.exec) graph.exec = instantiate(graph.graph);
    for (const Step &step : graph.steps) prepare(step, stream);
    note("launch graph of " + std::to_string(graph.steps.size()) + " steps", stream);
    OK(cudaGraphLaunch(graph.exec, streams[stream]));
    const Clock &call = order.queue(stream);
    for (const Step &step : graph.steps) finish(step, call);
  }

  // Its launches go on.
  bool destroy(Graph &graph) {
    release_hold();
    note("destroy graph", -1);
    if (graph.exec) OK(cudaGraphExecDestroy(graph.exec));
    OK(cudaGraphDestroy(graph.graph));
    return true;
  }

  void destroy_graph() {
    if (!graphs.empty() && destroy(graphs.front())) graphs.pop_front();
  }
};
