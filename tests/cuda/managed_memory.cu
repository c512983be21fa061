// Large managed and pinned allocations, which Outboard keeps on the card and moves in blocks of 64 KiB.

#include <fcntl.h>
#include <linux/io_uring.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <numeric>

#include "support/gpu.h"
#include "support/rounds.h"

constexpr int BLOCK_WORDS = 16 << 10;
// 5 MiB and a little, which ends inside a block and inside a chunk.
constexpr int COUNT = 80 * BLOCK_WORDS + 3;
// The simulator interprets kernels, so they touch only every so many words.
constexpr int STRIDE = 997;
constexpr cudaMemLocation GPU = {cudaMemLocationTypeDevice, 0}, CPU = {cudaMemLocationTypeHost, 0};

__global__ void add_strided_kernel(int *values, size_t count, int stride, int step) {
  for (size_t i = size_t(blockIdx.x * blockDim.x + threadIdx.x) * stride; i < count; i += 256 * size_t(stride))
    values[i] += step;
}

static void add_strided(int *values, size_t count, int step, cudaStream_t stream = 0, int stride = STRIDE) {
  add_strided_kernel<<<4, 64, 0, stream>>>(values, count, stride, step);
}

static int *counted_up(int *values, size_t count = COUNT) {
  for (size_t i = 0; i < count; i++) values[i] = i;
  return values;
}

// What `counted_up` and then `add_strided` leave.
static int after_adding(size_t i, int step) { return i + (i % STRIDE ? 0 : step); }

// Managed memory that a kernel has changed, and that the host has not touched since.
static int *on_the_card(size_t count = COUNT) {
  int *values = counted_up(managed(count), count);
  add_strided(values, count, 5);
  OK(cudaDeviceSynchronize());
  return values;
}

CASE(host_and_device_take_turns) {
  for (int count : {BLOCK_WORDS + 1, 20 * BLOCK_WORDS, COUNT}) {
    for (int *values : {managed(count), pinned(count)}) {
      std::vector<int> expected(count);
      // The host changes all words, then a few, then none, and then a few far apart.
      for (int host_stride : {1, 1, 301, count, 50001, 1}) {
        for (int i = host_stride - 1; i < count; i += host_stride) values[i] = expected[i] = expected[i] * 3 + i;
        add_strided(values, count, 7);
        for (int i = 0; i < count; i += STRIDE) expected[i] += 7;
        OK(cudaDeviceSynchronize());
        SAME_BYTES(values, expected.data(), count * sizeof(int));
      }
    }
  }
}

// On one host, so much goes to the card through shared pages.
CASE(a_large_fill_arrives_whole) {
  constexpr int WORDS = 10 * MiB;
  int *values = managed(WORDS), *device = on_device(WORDS);
  counted_up(values + 5 * BLOCK_WORDS, WORDS - 20 * BLOCK_WORDS);
  OK(cudaMemcpy(device, values, WORDS * sizeof(int), cudaMemcpyDefault));
  HOLDS(device + 5 * BLOCK_WORDS, WORDS - 20 * BLOCK_WORDS, i);
  OK(cudaDeviceReset());
}

CASE(new_memory_is_zeros_where_old_memory_was, "outboard") {
  managed(2 * BLOCK_WORDS);
  for (int round = 0; round < 3; round++) {
    int *values = managed(2 * BLOCK_WORDS);
    add_strided(values, 2 * BLOCK_WORDS, 9);
    OK(cudaDeviceSynchronize());
    EACH(2 * BLOCK_WORDS, values[i], i % STRIDE ? 0 : 9);
    OK(cudaFree(values));
  }
}

CASE(copies_and_memsets_in_every_direction) {
  constexpr size_t BYTES = COUNT * sizeof(int);
  int *first = on_the_card(), *second = managed(COUNT), *staging = pinned(COUNT), *device = on_device(COUNT);
  std::vector<int> pageable(COUNT);
  cudaStream_t stream = new_stream();
  first[1] = -1;
  OK(cudaMemcpy(second, first, BYTES, cudaMemcpyDefault));
  OK(cudaMemcpy(pageable.data(), second, BYTES, cudaMemcpyDefault));
  EACH(COUNT, pageable[i], i == 1 ? -1 : after_adding(i, 5));

  // The host has these pages when the copies overwrite them.
  EQ(second[2] + second[COUNT - 1], COUNT + 1);
  counted_up(pageable.data());
  OK(cudaMemcpy(second + 1, pageable.data(), BYTES - 4, cudaMemcpyDefault));
  EACH(COUNT, second[i], i ? i - 1 : 5);
  OK(cudaMemcpyAsync(staging, second, BYTES, cudaMemcpyDefault, stream));
  OK(cudaMemcpyAsync(first, staging, BYTES, cudaMemcpyDefault, stream));
  OK(cudaMemcpyAsync(device, first, BYTES, cudaMemcpyDefault, stream));
  OK(cudaMemsetAsync(first + 10, 0, 40, stream));
  OK(cudaStreamSynchronize(stream));
  HOLDS(device, COUNT, i ? i - 1 : 5);
  EACH(COUNT, first[i], i == 0 ? 5 : i >= 10 && i < 20 ? 0 : i - 1);
}

CASE(a_managed_pool_gives_the_same) {
  cudaMemPoolProps properties = {};
  properties.allocType = cudaMemAllocationTypeManaged;
  properties.location = GPU;
  cudaMemPool_t pool;
  MUST(cudaMemPoolCreate(&pool, &properties));
  cudaStream_t stream = new_stream();
  for (int round = 1; round <= 2; round++) {
    int *values;
    MUST(cudaMallocFromPoolAsync(&values, COUNT * sizeof(int), pool, stream));
    OK(cudaStreamSynchronize(stream));
    add_strided(counted_up(values), COUNT, round, stream);
    OK(cudaStreamSynchronize(stream));
    EACH(COUNT, values[i], after_adding(i, round));
    OK(cudaFreeAsync(values, stream));
  }
}

CASE(two_gpus_take_turns, "all-gpus") {
  need_two_gpus();
  int *values = on_the_card();
  MUST(cudaSetDevice(1));
  OK(cudaMemPrefetchAsync(values, COUNT * sizeof(int), {cudaMemLocationTypeDevice, 1}, 0));
  add_strided(values, COUNT, 1);
  OK(cudaDeviceSynchronize());
  MUST(cudaSetDevice(0));
  add_strided(values, COUNT, 1);
  OK(cudaDeviceSynchronize());
  EACH(COUNT, values[i], after_adding(i, 7));
}

CASE(memory_outlives_nothing_but_its_context) {
  for (int round = 0; round < 2; round++) {
    int *values = on_the_card();
    EQ(values[STRIDE], STRIDE + 5);
    OK(cudaDeviceReset());
  }
}

// ---- The program's own use of the pages ----

CASE(system_calls_reach_pages_that_are_on_the_card) {
  constexpr size_t BYTES = COUNT * sizeof(int);
  int *values = on_the_card(), *others = on_the_card(), file = scratch_file();
  EQ(write(file, values, BYTES), BYTES);
  EQ(pread(file, others + 1, BYTES - 4, 0), BYTES - 4);
  add_strided(others + 1, COUNT - 1, 1);
  OK(cudaDeviceSynchronize());
  EACH(COUNT, others[i], i ? after_adding(i - 1, 6) : 5);
}

CASE(arguments_of_calls_may_lie_in_pages_that_are_on_the_card) {
  struct Arguments {
    int *values, count, step;
  };
  int *memory = managed(COUNT), *device = on_device(64);
  auto *arguments = (Arguments *)(memory + 10 * BLOCK_WORDS);
  auto *free_and_total = (size_t *)(memory + 40 * BLOCK_WORDS);
  *arguments = {device, 64, 3};
  void *list[] = {&arguments->values, &arguments->count, &arguments->step};
  for (int round = 0; round < 3; round++) {
    OK(cudaLaunchKernel((void *)add_kernel, 1, 64, list));
    OK(cudaDeviceSynchronize());
  }
  OK(cudaMemGetInfo(free_and_total, free_and_total + 1));
  TRUE(free_and_total[0] < free_and_total[1]);
  HOLDS(device, 64, 9);
}

CASE(a_forked_child_has_the_memory_as_it_was, "outboard") {
  // The promise is for mirrors. On one host, a client that cannot page has shared pages unless it asks for a mirror.
  setenv("OUTBOARD_MANAGED_MEMORY", "card", 1);
  int *values = on_the_card(), *untouched = managed(COUNT), turn[2];
  EQ(pipe(turn), 0);
  pid_t child = fork();
  if (child == 0) {
    char byte;
    EQ(read(turn[0], &byte, 1), 1);
    EACH(COUNT, values[i] + untouched[i], after_adding(i, 5));
    memset(values, 0xff, COUNT * sizeof(int));
    _exit(check::failures());
  }
  values[1] = -1;
  add_strided(values, COUNT, 1);
  OK(cudaDeviceSynchronize());
  EQ(write(turn[1], "", 1), 1);
  EQ(wait_for_exit(child), 0);
  EACH(COUNT, values[i], i == 1 ? -1 : after_adding(i, 6));
  HOLDS(values, COUNT, i == 1 ? -1 : after_adding(i, 6));
}

HELPER(debuggee) {
  Peer debugger = Peer::parent();
  bool is_traced = ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0;
  debugger.send(is_traced ? getpid() : 0);
  if (!is_traced) return;
  int *values = on_the_card();
  debugger.send(values);
  raise(SIGSTOP);
  add_strided(values, COUNT, 1);
  HOLDS(values + 100 * STRIDE, 2, i ? -2 : 0);
}

CASE(a_debugger_reads_and_writes_the_memory, "outboard") {
  Peer debuggee({"debuggee"});
  pid_t pid = debuggee.receive<pid_t>();
  if (!pid) check::skip("ptrace is forbidden here");
  int *word = debuggee.receive<int *>() + 100 * STRIDE, status;
  EQ(waitpid(pid, &status, 0), pid);
  EQ(int(ptrace(PTRACE_PEEKDATA, pid, word, nullptr)), 100 * STRIDE + 5);
  EQ(ptrace(PTRACE_POKEDATA, pid, word, -1 - (1L << 32)), 0);
  EQ(ptrace(PTRACE_DETACH, pid, nullptr, nullptr), 0);
}

CASE(the_programs_handler_of_segfaults_is_left_alone) {
  static sigjmp_buf resume;
  static volatile int faults;
  signal(SIGSEGV, [](int) { faults++, siglongjmp(resume, 1); });
  if (sigsetjmp(resume, 1) == 0) {
    int *values = on_the_card();
    EACH(COUNT, values[i], after_adding(i, 5));
    EQ(faults, 0);
    *(volatile int *)mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
  }
  EQ(faults, 1);
}

// Linux moves no page that a device may be using, and sees no store that a device makes.
CASE(pages_that_are_registered_for_io_stay_in_step, "outboard") {
  io_uring_params parameters = {};
  int ring = syscall(SYS_io_uring_setup, 1, &parameters), *values = managed(COUNT);
  iovec buffer = {values + 3 * BLOCK_WORDS / 2, 4096};
  if (ring < 0 || syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1) != 0)
    check::skip("io_uring is forbidden here");
  values[BLOCK_WORDS + 1] = values[2 * BLOCK_WORDS + 1] = 1;
  for (int round = 1; round <= 3; round++) {
    add_strided(values, COUNT, 10);
    OK(cudaDeviceSynchronize());
    EACH(COUNT, values[i], i % STRIDE == 0 ? 10 * round : i == BLOCK_WORDS + 1 || i == 2 * BLOCK_WORDS + 1 ? round : 0);
    values[BLOCK_WORDS + 1]++, values[2 * BLOCK_WORDS + 1]++;
  }
}

// ---- Host and device at the same time ----

CASE(no_store_is_lost_while_other_threads_launch) {
  constexpr int ROUNDS = 40;
  for (int *values : {managed(COUNT), pinned(COUNT)}) {
    memset(values, 0, COUNT * sizeof(int));
    std::atomic<bool> is_over{false};
    int passes[2] = {};
    {
      auto count_passes = [&](int own) {
        for (; !is_over; passes[own]++)
          for (int i = 1 + own; i < COUNT; i += STRIDE) ((volatile int *)values)[i]++;
      };
      Thread first([&] { count_passes(0); });
      Thread second([&] { count_passes(1); });
      for (int round = 0; round < ROUNDS; round++) {
        add_strided(values, COUNT, 1);
        if (round % 4 == 0) OK(cudaDeviceSynchronize());
      }
      OK(cudaDeviceSynchronize());
      is_over = true;
    }
    auto expected = [&](int i) { return i % STRIDE == 0 ? ROUNDS : i % STRIDE <= 2 ? passes[i % STRIDE - 1] : 0; };
    EACH(COUNT, values[i], expected(i));
    int *device = on_device(COUNT);
    OK(cudaMemcpy(device, values, COUNT * sizeof(int), cudaMemcpyDefault));
    HOLDS(device, COUNT, expected(i));
  }
}

__global__ void set_even_bytes(Byte *bytes) { bytes[2 * (blockIdx.x * blockDim.x + threadIdx.x)] = 1; }

CASE(neighbouring_bytes_of_both_sides_survive) {
  constexpr int BYTES = 160 << 10;
  for (Byte *bytes : {managed<Byte>(5 * MiB), pinned<Byte>(5 * MiB)}) {
    memset(bytes, 0, BYTES);
    KernelGate gate;
    cudaStream_t stream = new_stream(cudaStreamNonBlocking), other = new_stream(cudaStreamNonBlocking);
    load_kernels();
    set_even_bytes<<<1, 1>>>(bytes);
    OK(cudaDeviceSynchronize());
    gate.close(other);
    set_even_bytes<<<BYTES / 512, 256, 0, stream>>>(bytes);
    for (int i = 1; i < BYTES; i += 2) bytes[i] = 2;
    gate.open_and_finish();
    EACH(BYTES, bytes[i], 1 + i % 2);
    Byte *device = on_device<Byte>(BYTES);
    OK(cudaMemcpy(device, bytes, BYTES, cudaMemcpyDefault));
    SAME_BYTES(download(device, BYTES).data(), bytes, BYTES);
  }
}

CASE(host_functions_see_the_memory_in_stream_order) {
  static int *values, wrong;
  for (int *memory : {managed(COUNT), pinned(COUNT)}) {
    values = counted_up(memory);
    auto work = [&](cudaStream_t stream) {
      add_strided(values, COUNT, 5, stream);
      auto undo = [](void *) {
        for (int i = 0; i < COUNT; i += STRIDE) wrong += values[i] != i + 5, values[i] = i - 1;
      };
      OK(cudaLaunchHostFunc(stream, undo, nullptr));
      add_strided(values, COUNT, 1, stream);
    };
    work(new_stream());
    OK(cudaDeviceSynchronize());
    cudaGraphExec_t graph = instantiate(capture(work));
    for (int round = 0; round < 2; round++) launch_and_wait(graph);
    EQ(wrong, 0);
    EACH(COUNT, values[i], i);
  }
}

constexpr int ROUNDS = 4;

// In each round, one thread waits for the host's flag, answers the host's data, and sets its own flag. Each other
// thread block has a thread that stays until the end.
__global__ void answer_rounds(volatile int *flags, volatile int *data, int count, volatile int *is_over) {
  if (blockIdx.x > 0 && threadIdx.x == 0)
    while (!*is_over) __nanosleep(1000000);
  for (int round = 1; round <= ROUNDS && blockIdx.x + threadIdx.x == 0; round++) {
    for (int tries = 0; flags[0] != round && tries < 10000 * PATIENCE_S; tries++) __nanosleep(100000);
    __threadfence_system();
    for (int i = 0; i < count; i += STRIDE) data[i] = -data[i];
    __threadfence_system();
    flags[1] = round;
  }
  if (blockIdx.x + threadIdx.x == 0) *is_over = 1;
  __syncthreads();
}

static void ask_rounds(volatile int *flags, volatile int *data, int count, int blocks = 1, int threads = 1) {
  flags[0] = flags[1] = 0;
  answer_rounds<<<blocks, threads>>>(flags, data, count, on_device());
  ask_and_check(flags, data, count, STRIDE, ROUNDS);
}

CASE(data_arrives_before_a_flag_that_follows_it) {
  for (int *data : {managed(COUNT + 2), pinned(COUNT + 2)}) ask_rounds(data + COUNT, data, COUNT);
}

CASE(data_arrives_before_a_flag_in_a_small_allocation) {
  ask_rounds(managed(2), managed(COUNT), COUNT);
  ask_rounds(pinned(2, cudaHostAllocMapped), managed(COUNT), COUNT);
  ask_rounds(pinned(2, cudaHostAllocMapped), pinned(COUNT), COUNT);
}

CASE(data_is_there_once_a_stream_has_set_a_flag) {
  volatile int *flag = pinned(1, cudaHostAllocMapped);
  *flag = -1;
  int *values = counted_up(managed(COUNT));
  for (int round = 1; round <= 3; round++) {
    add_strided(values, COUNT, 1);
    OK(D(cuStreamWriteValue32)(0, address((void *)flag), round, 0));
    TRUE(eventually([&] { return *flag == round; }));
    EACH(COUNT, values[i], after_adding(i, round));
  }
}

// No other kernel finds room beside this one, Outboard's own included.
CASE(a_kernel_that_fills_the_gpu_still_hears_from_the_host, "alone") {
  constexpr int THREADS = 1024;
  int *data = pinned(COUNT + 2), *unified = on_the_card(COUNT + 2);
  int per_multiprocessor = GET(int, cudaOccupancyMaxActiveBlocksPerMultiprocessor(&out, answer_rounds, THREADS, 0));
  int blocks = per_multiprocessor * attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  ask_rounds(data + COUNT, data, COUNT, blocks, THREADS);
  if (check::failures() == 0) ask_rounds(unified + COUNT, unified, COUNT, blocks, THREADS);
}

// ---- Advice, and where the memory is ----

CASE(advice_and_prefetches_are_remembered_by_range) {
  constexpr size_t PART = MiB;
  Byte *memory = managed<Byte>(4 * PART);
  auto of = [&](cudaMemRangeAttribute which, int first, int parts) {
    return GET(int, cudaMemRangeGetAttribute(&out, sizeof out, which, memory + first * PART, parts * PART));
  };
  OK(cudaMemAdvise(memory, 2 * PART, cudaMemAdviseSetReadMostly, GPU));
  OK(cudaMemAdvise(memory, PART, cudaMemAdviseUnsetReadMostly, GPU));
  OK(cudaMemAdvise(memory + PART, 3 * PART, cudaMemAdviseSetPreferredLocation, GPU));
  OK(cudaMemAdvise(memory + 3 * PART, PART, cudaMemAdviseSetPreferredLocation, CPU));
  OK(cudaMemAdvise(memory + 2 * PART, PART, cudaMemAdviseSetAccessedBy, GPU));
  OK(cudaMemPrefetchAsync(memory, 2 * PART, GPU, 0));
  OK(cudaMemPrefetchAsync(memory + 2 * PART, PART, CPU, 0));
  OK(cudaDeviceSynchronize());
  constexpr int NONE = cudaInvalidDeviceId, HOST = cudaCpuDeviceId;
  const int read_mostly[] = {0, 1, 0, 0}, preferred[] = {NONE, 0, 0, HOST};
  const int accessed_by[] = {NONE, NONE, 0, NONE}, prefetched_to[] = {0, 0, HOST, NONE};
  EACH(4, of(cudaMemRangeAttributeReadMostly, i, 1), read_mostly[i]);
  EACH(4, of(cudaMemRangeAttributePreferredLocation, i, 1), preferred[i]);
  EACH(4, of(cudaMemRangeAttributeAccessedBy, i, 1), accessed_by[i]);
  EACH(4, of(cudaMemRangeAttributeLastPrefetchLocation, i, 1), prefetched_to[i]);
  // An attribute holds for a range only if it holds for all its pages.
  EQ(of(cudaMemRangeAttributeReadMostly, 1, 2), 0);
  EQ(of(cudaMemRangeAttributePreferredLocation, 1, 2), 0);
  EQ(of(cudaMemRangeAttributePreferredLocation, 2, 2), NONE);
  EQ(of(cudaMemRangeAttributeAccessedBy, 1, 2), NONE);
  EQ(of(cudaMemRangeAttributeLastPrefetchLocation, 1, 2), NONE);
}

HELPER(advice_moves_memory_off_the_card_and_back) {
  constexpr size_t HALF = 128 * MiB, WORDS = 2 * HALF / sizeof(int), FAR = 400 * STRIDE;
  on_the_card();
  size_t before = free_bytes();
  auto taken_mib = [&] { return (before - free_bytes() + 16 * MiB) / (32 * MiB) * 32; };
  int *values = managed(WORDS);
  auto step = [&] { add_strided(values, WORDS, 1, 0, FAR), OK(cudaDeviceSynchronize()); };
  step();
  EQ(taken_mib(), 256);
  OK(cudaMemAdvise(values, HALF, cudaMemAdviseSetPreferredLocation, CPU));
  step();
  EQ(taken_mib(), 128);
  OK(cudaMemPrefetchAsync(values, HALF, GPU, 0));
  step();
  EQ(taken_mib(), 256);
  EACH(WORDS / FAR, values[i * FAR], 3);
  OK(cudaFree(values));
  EQ(taken_mib(), 0);
}

// Takes the size of the card in MiB.
HELPER(more_than_the_card_holds) {
  constexpr size_t FAR = 400 * STRIDE;
  size_t card = atol(check::argument(0)) * MiB, words = card * 5 / 4 / sizeof(int);
  MUST(cudaFree(nullptr));
  size_t most = free_bytes();
  int *values = managed(words);
  auto step = [&](int round) {
    add_strided(values, words, 1, 0, FAR);
    OK(cudaDeviceSynchronize());
    EACH(words / FAR, values[i * FAR], round);
  };
  step(1);
  TRUE(free_bytes() < card / 4);
  // This fitted before there was any managed memory, and so it must now, even behind unfinished work.
  add_strided(values, words, 1, 0, FAR);
  int *device = on_device((most - 32 * MiB) / sizeof(int));
  step(3);
  void *more;
  FAILS(cudaMalloc(&more, 64 * MiB), cudaErrorMemoryAllocation);
  FAILS(cudaMallocManaged(&more, size_t(900) << 30), cudaErrorMemoryAllocation);
  OK(cudaFree(device));
}

// ---- Clients for tests/rig/managed_memory.py ----

static void wait_for_signal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  printf("%d holding\n", getpid());
  fflush(stdout);
  int number;
  sigwait(&signals, &number);
}

// Takes the name of a step, and how often to take it. Each step ends with a wait.
HELPER(steps) {
  constexpr size_t WORDS = 16 * MiB / sizeof(int), MIDDLE = WORDS / 2 / STRIDE * STRIDE;
  std::string step = check::argument(0);
  int rounds = atoi(check::argument(1)), *small = on_device();
  int *values = step == "pinned_word" ? pinned(WORDS) : managed(WORDS);
  if (step != "untouched") counted_up(values, WORDS);
  for (int round = 0; round <= rounds; round++) {
    // Equal words would be compressed, on a machine so busy that the link seems slow.
    if (step == "refill") std::iota(values, values + WORDS, round + 1);
    if (step == "pinned_word" || step == "untouched")
      add(values + MIDDLE, 1, 1);
    else if (step == "beside")
      add(small, 1, 1);
    else
      add_strided(values, WORDS, 1);
    if (step == "prefetch") OK(cudaMemPrefetchAsync(values, 4 * MiB, CPU, 0));
    OK(cudaDeviceSynchronize());
    if (step == "peek" || step == "pinned_word") EQ(values[MIDDLE], MIDDLE + round + 1);
    if (step == "untouched") EQ(values[MIDDLE], round + 1);
  }
}

HELPER(touch_after_signal) {
  int *values = on_the_card();
  wait_for_signal();
  printf("read %d\n", values[100 * STRIDE] - 100 * STRIDE);
}

__global__ void trap() { __trap(); }

HELPER(touch_after_fault) {
  int *values = on_the_card();
  trap<<<1, 1>>>();
  TRUE(cudaDeviceSynchronize() != cudaSuccess);
  printf("read %d\n", values[100 * STRIDE] - 100 * STRIDE);
}

// Takes "managed" or "device", a size in MiB, and how many turns to take. Each turn changes one word, and checks all.
HELPER(hold_weights) {
  constexpr size_t FAR = 100 * STRIDE;
  size_t words = atol(check::argument(1)) * MiB / sizeof(int);
  int *weights = check::argument(0) == std::string("managed") ? managed(words) : on_device(words);
  add_strided(weights, words, 7, 0, FAR);
  for (int turn = 1; turn <= atoi(check::argument(2)); turn++) {
    OK(cudaDeviceSynchronize());
    wait_for_signal();
    // Managed memory may be touched while it is swapped out.
    if (check::argument(0) == std::string("managed")) EQ(weights[turn * FAR], 7);
    add(weights + 1, 1, 1);
    EQ(value_at(weights + 1), turn);
    EACH(words / FAR, value_at(weights + i * FAR), 7);
  }
}
