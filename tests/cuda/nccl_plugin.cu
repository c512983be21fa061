// Two ranks that use Outboard's network plugin as NCCL does, with kernels that the simulator can run.
// tests/rig/nccl_plugin.py starts them: `PROGRAM ranks ROUNDS`. The first rank has the first GPU and sends, and the
// second receives.

#include <dlfcn.h>

#include "support/gpu.h"

struct Handle {
  char bytes[128];
};

// Version 6 of NCCL's interface.
struct Plugin {
  const char *name;
  int (*init)(void *);
  int (*devices)(int *);
  int (*properties)(int, void *);
  int (*listen)(int, Handle *, void **);
  int (*connect)(int, Handle *, void **);
  int (*accept)(void *, void **);
  int (*register_memory)(void *, void *, int, int, void **);
  void *register_dma_buffer;
  int (*deregister)(void *, void *);
  int (*send)(void *, void *, int, int, void *, void **);
  int (*receive)(void *, int, void **, int *, int *, void **, void **);
  void *flush;
  int (*test)(void *, int *, int *);
  int (*close_sender)(void *);
  int (*close_receiver)(void *);
  int (*close_listener)(void *);
};

constexpr int SMALL_WORDS = 16 << 10, LARGE_WORDS = 1 << 20, PAGE_WORDS = 16 << 10;
// Kernels write and read only every STRIDE-th word of a message, since the simulator interprets them.
constexpr int STRIDE = 1021, THREADS = 32;
constexpr long PATIENCE = 2000000000;

// A connection's memory, in NCCL's layout: the buffers, the counter of steps that have been taken out, and above it the
// counter of those that have been put in, with their sizes.
struct Memory {
  int small[SMALL_WORDS], large[LARGE_WORDS];
  volatile long head;
  int after_head[PAGE_WORDS - 2];
  volatile long tail, size;
};

// Odd rounds are small. The sending thread then looks into the buffer, as NCCL's does for its flags.
__host__ __device__ int *buffer_of(Memory *memory, int round) { return round % 2 ? memory->small : memory->large; }
__host__ __device__ int words_of(int round) { return (round % 2 ? SMALL_WORDS : LARGE_WORDS) - round % 7; }
__host__ __device__ int word_of(int round, int i) { return round * 1000003 + i + 5000; }

__device__ void await(volatile long *counter, long value) {
  for (long tries = 0; *counter < value && tries < PATIENCE; tries++) __nanosleep(1000);
}

__global__ void produce(Memory *memory, int rounds) {
  for (int round = 0; round < rounds; round++) {
    await(&memory->head, round);
    for (int i = threadIdx.x * STRIDE; i < words_of(round); i += THREADS * STRIDE)
      buffer_of(memory, round)[i] = word_of(round, i);
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x > 0) continue;
    memory->size = 4L * words_of(round);
    __threadfence_system();
    memory->tail = round + 1;
  }
}

__global__ void consume(Memory *memory, int rounds, int *wrong) {
  for (int round = 0; round < rounds; round++) {
    await(&memory->tail, round + 1);
    volatile int *buffer = buffer_of(memory, round);
    for (int i = threadIdx.x * STRIDE; i < words_of(round); i += THREADS * STRIDE)
      if (buffer[i] != word_of(round, i)) atomicAdd(wrong, 1);
    __syncthreads();
    if (threadIdx.x == 0) memory->head = round + 1;
  }
}

static const Plugin &open_plugin(int rank) {
  setlinebuf(stdout);
  MUST(cudaSetDevice(rank));
  std::string file = std::string("libnccl-net-") + getenv("NCCL_NET_PLUGIN") + ".so";
  auto *plugin = (const Plugin *)dlsym(dlopen(file.c_str(), RTLD_NOW), "ncclNetPlugin_v6");
  MUST(plugin ? plugin->init(nullptr) : -1);
  EQ(GET(int, plugin->devices(&out)), 1);
  long properties[8];
  OK(plugin->properties(0, properties));
  return *plugin;
}

static Memory *memory_for(const Plugin &plugin, void *connection) {
  Memory *memory = pinned<Memory>(1, cudaHostAllocMapped);
  memory->size = -1;
  void *registration;
  MUST(plugin.register_memory(connection, memory->small, sizeof memory->small, 1, &registration));
  MUST(plugin.register_memory(connection, memory->large, sizeof memory->large, 1, &registration));
  return memory;
}

// Ends the rank as NCCL's error would.
static void require(int status, const char *step) {
  if (status == 0) return;
  printf("%s failed with %d\n", step, status);
  _exit(3);
}

static int await_message(const Plugin &plugin, void *message) {
  int done = 0, size = 0;
  while (require(plugin.test(message, &done, &size), "a message"), !done) usleep(50);
  return size;
}

HELPER(ranks) {
  int rounds = atoi(check::argument(0));
  Peer second({"receiving_rank", check::argument(0)});
  const Plugin &plugin = open_plugin(0);
  Handle handle = second.receive<Handle>();
  void *connection, *message;
  require(plugin.connect(0, &handle, &connection), "connecting");
  Memory *memory = memory_for(plugin, connection);
  produce<<<1, THREADS>>>(memory, rounds);
  for (int round = 0; round < rounds; round++) {
    while (memory->tail <= round || memory->size < 0) usleep(50);
    volatile int *buffer = buffer_of(memory, round);
    while (round % 2 && buffer[3 * STRIDE] != word_of(round, 3 * STRIDE)) usleep(50);
    require(plugin.send(connection, (void *)buffer, memory->size, 0, nullptr, &message), "sending");
    EQ(await_message(plugin, message), 4 * words_of(round));
    memory->size = -1;
    __sync_synchronize();
    memory->head = round + 1;
  }
  OK(cudaDeviceSynchronize());
  OK(cudaFreeHost(memory));
  OK(plugin.close_sender(connection));
}

HELPER(receiving_rank) {
  int rounds = atoi(check::argument(0)), tag = 0;
  const Plugin &plugin = open_plugin(1);
  void *listener, *connection = nullptr, *message, *registration = nullptr;
  Peer first = Peer::parent();
  first.send(GET(Handle, plugin.listen(0, &out, &listener)));
  while (!connection) require(plugin.accept(listener, &connection), "accepting");
  OK(plugin.close_listener(listener));
  Memory *memory = memory_for(plugin, connection);
  int *wrong = on_device();
  consume<<<1, THREADS>>>(memory, rounds, wrong);
  for (int round = 0; round <= rounds; round++) {
    while (memory->head < round) usleep(50);
    void *buffer = buffer_of(memory, round);
    int room = round % 2 ? sizeof memory->small : sizeof memory->large;
    require(plugin.receive(connection, 1, &buffer, &room, &tag, &registration, &message), "receiving");
    // The last message never comes. NCCL leaves such a one behind when it aborts.
    if (round == rounds) break;
    EQ(await_message(plugin, message), 4 * words_of(round));
    memory->tail = round + 1;
    if (round == 2) printf("%d receiving\n", getpid());
  }
  EQ(value_at(wrong), 0);
  OK(cudaFreeHost(memory));
  OK(plugin.close_receiver(connection));
}
