// A CUDA program for the tests of sharing. It reads one order a line, and answers "ok" or "error N".
// It loads libcuda.so.1 by name, so it needs no toolkit. Sizes are in MiB.
//
//   use=N                        makes device N current
//   plain=N pooled=N mapped=N    allocates by that route, and fills the memory with a pattern of its own
//   array=N                      allocates what cannot be swapped
//   verify                       reads everything back
//   free                         frees the plain allocations
//   work=N                       adds 1 to a word of every allocation N times, with graphs if one has been made
//   burst=N                      as work=N, but with no graph and with one wait at the end
//   busy                         does that until the next line comes, and answers how often
//   begin, end                   captures such a step into a graph
//   outlive                      runs a graph that fills and copies new memory, frees that memory, and keeps the graph
//   download                     queues a copy of the first allocation to the host, and stops this process
//   stand, go                    runs a graph in the other stream that stands at a host node until "go"
//   endless                      starts a kernel that never ends
//   late=N                       N times: polls pinned memory for the last store of a slow kernel, with no wait for it
//   handshake=N                  N times: a kernel that spins until a later one in another stream has run
//   offer, accept                shares a counter with another process, through the file "handle"
//   meet=N                       N times: adds 1 to that counter, and spins until the other process has too
//   counter                      prints that counter
//   child, exit                  has a child process, which is this program too, take the orders until "exit"
//   ids                          prints the UUID of device 0, as CUDA and as NVML give it
//   nvml                         prints how many programs NVML lists on device 0
#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long Address;
typedef unsigned long long Word;

static const char PTX[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".entry bump(.param .u64 at) { .reg .u64 %a; ld.param.u64 %a, [at]; red.global.add.u32 [%a], 1; ret; }\n"
    ".entry slow(.param .u64 at, .param .u32 value) { .reg .u64 %a; .reg .u32 %v; .reg .pred %p; mov.u32 %v, 0;\n"
    "  again: nanosleep.u32 1000000; add.u32 %v, %v, 1; setp.lt.u32 %p, %v, 50; @%p bra again;\n"
    "  ld.param.u64 %a, [at]; ld.param.u32 %v, [value]; st.volatile.global.u32 [%a], %v; ret; }\n"
    ".entry await(.param .u64 at, .param .u32 least) { .reg .u64 %a; .reg .u32 %v, %l; .reg .pred %p;\n"
    "  ld.param.u64 %a, [at]; ld.param.u32 %l, [least];\n"
    "  again: nanosleep.u32 100000; ld.volatile.global.u32 %v, [%a]; setp.lt.u32 %p, %v, %l; @%p bra again; ret; }\n";

static void *driver, *bump, *await, *slow, *stream, *other_stream, *graph;
static int device, count;
static struct {
  Address address;
  size_t bytes;
  unsigned added;
  int plain;
} held[64];

// Every argument is an integer or a pointer, and is passed as a whole register or stack slot.
#define CALL(name, ...)                                                                                   \
  do {                                                                                                    \
    Word a[11] = {__VA_ARGS__};                                                                           \
    int (*call)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word) = dlsym(driver, #name); \
    int result = call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);                 \
    if (result) return result;                                                                            \
  } while (0)
#define P(pointer) ((Word)(pointer))

static int use(int number) {
  void *context, *module;
  CALL(cuDevicePrimaryCtxRetain, P(&context), device = number);
  CALL(cuCtxSetCurrent, P(context));
  CALL(cuModuleLoadData, P(&module), P(PTX));
  CALL(cuModuleGetFunction, P(&bump), P(module), P("bump"));
  CALL(cuModuleGetFunction, P(&await), P(module), P("await"));
  CALL(cuModuleGetFunction, P(&slow), P(module), P("slow"));
  CALL(cuStreamCreate, P(&stream), 1);
  CALL(cuStreamCreate, P(&other_stream), 1);
  return 0;
}

static int start(void) {
  CALL(cuInit, 0);
  return use(0);
}

static unsigned pattern(int index, size_t mib) { return (getpid() * 64u + index) * 2654435761u + mib; }

static int map(Address *address, size_t bytes) {
  struct {
    int type, handle_types, location_type, location_id;
    Word rest[2];
  } properties = {1, 0, 1, device, {0, 0}};
  int access[3] = {1, device, 3};
  Word handle;
  CALL(cuMemCreate, P(&handle), bytes, P(&properties), 0);
  CALL(cuMemAddressReserve, P(address), bytes, 0, 0, 0);
  CALL(cuMemMap, *address, bytes, 0, handle, 0);
  CALL(cuMemSetAccess, *address, bytes, P(access), 1);
  CALL(cuMemRelease, handle);
  return 0;
}

static int allocate(const char *route, size_t mib) {
  Address address;
  int result, plain = !strcmp(route, "plain");
  if (plain) CALL(cuMemAlloc_v2, P(&address), mib << 20);
  if (!strcmp(route, "pooled")) CALL(cuMemAllocAsync, P(&address), mib << 20, P(stream));
  if (!strcmp(route, "mapped") && (result = map(&address, mib << 20))) return result;
  for (size_t i = 0; i < mib; i++) CALL(cuMemsetD32Async, address + (i << 20), pattern(count, i), 1 << 18, P(stream));
  held[count].address = address, held[count].bytes = mib << 20, held[count].added = 0, held[count++].plain = plain;
  CALL(cuStreamSynchronize, P(stream));
  return 0;
}

static int array(size_t mib) {
  struct {
    size_t width, height;
    int format, channels;
  } shape = {1024, mib << 8, 3, 1};
  void *made;
  CALL(cuArrayCreate_v2, P(&made), P(&shape));
  return 0;
}

static int verify(void) {
  static unsigned words[1 << 18];
  for (int index = 0; index < count; index++)
    for (size_t mib = 0; mib < held[index].bytes >> 20; mib++) {
      CALL(cuMemcpyDtoH_v2, P(words), held[index].address + (mib << 20), sizeof words);
      if (mib == 0) words[0] -= held[index].added;
      if (words[0] != pattern(index, mib) || memcmp(words, words + 1, sizeof words - 4)) return -1;
    }
  return 0;
}

static int launch(void *kernel, void *in, Address address, unsigned value) {
  void *parameters[] = {&address, &value};
  CALL(cuLaunchKernel, P(kernel), 1, 1, 1, 1, 1, 1, 0, P(in), P(parameters), 0);
  return 0;
}

static int launch_step(void) {
  int result = 0;
  for (int index = 0; index < count && !result; index++) result = launch(bump, stream, held[index].address, 0);
  return result;
}

static int work(size_t steps) {
  for (size_t step = 0; step < steps; step++) {
    int result;
    if (graph) CALL(cuGraphLaunch, P(graph), P(stream));
    if (!graph && (result = launch_step())) return result;
    for (int index = 0; index < count; index++) held[index].added++;
    CALL(cuStreamSynchronize, P(stream));
  }
  return 0;
}

static int burst(size_t steps) {
  for (size_t step = 0; step < steps; step++) {
    int result = launch_step();
    if (result) return result;
    for (int index = 0; index < count; index++) held[index].added++;
  }
  CALL(cuStreamSynchronize, P(stream));
  return 0;
}

static int busy(void) {
  int steps = 0, result = 0;
  for (struct pollfd input = {0, POLLIN, 0}; !result && !poll(&input, 1, 1); steps++) result = work(1);
  printf("%d ", steps);
  return result;
}

static int begin_capture(void) {
  CALL(cuStreamBeginCapture_v2, P(stream), 0);
  return launch_step();
}

static int end_capture(void) {
  void *captured;
  CALL(cuStreamEndCapture, P(stream), P(&captured));
  if (graph) CALL(cuGraphExecDestroy, P(graph));
  CALL(cuGraphInstantiateWithFlags, P(&graph), P(captured), 0);
  CALL(cuGraphDestroy, P(captured));
  return 0;
}

// From the second time on, the instance that has outlived its memory is updated.
static int outlive(void) {
  static void *instance;
  static unsigned round;
  const size_t bytes = 4 << 20;
  unsigned *host = aligned_alloc(1 << 20, bytes);
  Address address;
  Word outcome[3];
  void *captured;
  int result = map(&address, bytes);
  if (result) return result;
  CALL(cuMemHostRegister_v2, P(host), bytes, 0);
  CALL(cuStreamBeginCapture_v2, P(stream), 0);
  CALL(cuMemsetD32Async, address, ++round, bytes / 4, P(stream));
  CALL(cuMemcpyDtoHAsync_v2, P(host), address, bytes, P(stream));
  CALL(cuStreamEndCapture, P(stream), P(&captured));
  if (instance) CALL(cuGraphExecUpdate_v2, P(instance), P(captured), P(outcome));
  if (!instance) CALL(cuGraphInstantiateWithFlags, P(&instance), P(captured), 0);
  CALL(cuGraphDestroy, P(captured));
  CALL(cuGraphLaunch, P(instance), P(stream));
  CALL(cuStreamSynchronize, P(stream));
  CALL(cuMemHostUnregister, P(host));
  CALL(cuMemUnmap, address, bytes);
  return host[0] == round && !memcmp(host, host + 1, bytes - 4) ? 0 : -1;
}

// Registered memory is a mirror on every link, so the bytes have to come through the link while nobody reads it.
static int download(void) {
  unsigned *host = aligned_alloc(1 << 20, held[0].bytes);
  CALL(cuMemHostRegister_v2, P(host), held[0].bytes, 0);
  CALL(cuMemcpyDtoHAsync_v2, P(host), held[0].address, held[0].bytes, P(stream));
  raise(SIGSTOP);
  CALL(cuStreamSynchronize, P(stream));
  for (size_t mib = 0; mib < held[0].bytes >> 20; mib++)
    if (host[(mib << 18) + 1] != pattern(0, mib)) return -1;
  return 0;
}

static volatile int is_standing;

static void stand_still(void *unused) {
  while (is_standing) usleep(1000);
}

static int stand(int stands) {
  void *captured, *instance;
  is_standing = stands;
  if (!stands) {
    CALL(cuCtxSynchronize, 0);
    return 0;
  }
  CALL(cuStreamBeginCapture_v2, P(other_stream), 0);
  CALL(cuLaunchHostFunc, P(other_stream), P(stand_still), 0);
  CALL(cuStreamEndCapture, P(other_stream), P(&captured));
  CALL(cuGraphInstantiateWithFlags, P(&instance), P(captured), 0);
  CALL(cuGraphLaunch, P(instance), P(other_stream));
  return 0;
}

static int late(size_t rounds) {
  static volatile unsigned *word;
  if (!word) CALL(cuMemHostAlloc, P(&word), 16 << 20, 2);
  for (size_t round = 0; round < rounds; round++) {
    unsigned value = *word + 1;
    int result = launch(slow, stream, P(word), value);
    if (result) return result;
    for (int tries = 0; *word != value; usleep(1000))
      if (++tries > 20000) return -1;
  }
  return 0;
}

static int handshake(size_t rounds) {
  Address flag;
  CALL(cuMemAlloc_v2, P(&flag), 4);
  CALL(cuMemsetD32_v2, flag, 0, 1);
  CALL(cuCtxSynchronize, 0);
  for (unsigned round = 1; round <= rounds; round++) {
    int result = launch(await, stream, flag, round);
    usleep(100000);
    if (result || (result = launch(bump, other_stream, flag, 0))) return result;
  }
  CALL(cuCtxSynchronize, 0);
  return 0;
}

static Address counter;

static int share(int offers) {
  struct Handle {
    char bytes[64];
  } handle;
  FILE *file = fopen("handle", offers ? "w" : "r");
  if (offers) {
    CALL(cuMemAlloc_v2, P(&counter), 4);
    CALL(cuMemsetD32_v2, counter, 0, 1);
    CALL(cuCtxSynchronize, 0);
    CALL(cuIpcGetMemHandle, P(&handle), counter);
    return !fwrite(&handle, sizeof handle, 1, file) || fclose(file);
  }
  int (*open_handle)(Address *, struct Handle, unsigned) = dlsym(driver, "cuIpcOpenMemHandle_v2");
  return !fread(&handle, sizeof handle, 1, file) || fclose(file) ? -1 : open_handle(&counter, handle, 1);
}

static int meet(size_t rounds) {
  static unsigned met;
  for (size_t round = 0; round < rounds; round++) {
    int result = launch(bump, stream, counter, 0);
    if (result || (result = launch(await, stream, counter, 2 * ++met))) return result;
  }
  CALL(cuStreamSynchronize, P(stream));
  return 0;
}

static int print_counter(void) {
  unsigned value;
  CALL(cuMemcpyDtoH_v2, P(&value), counter, 4);
  printf("%u ", value);
  return 0;
}

static int count_programs(void) {
  void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW), *gpu;
  int (*init)(void) = dlsym(library, "nvmlInit_v2");
  int (*find)(unsigned, void **) = dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
  int (*list)(void *, unsigned *, void *) = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v3");
  Word programs[64];
  unsigned listed = 8;
  int result = init();
  if (result || (result = find(0, &gpu)) || (result = list(gpu, &listed, programs))) return result;
  printf("%u ", listed);
  return 0;
}

static const char *own_path;

static int print_ids(void) {
  void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW), *gpu;
  int (*init)(void) = dlsym(library, "nvmlInit_v2");
  int (*find)(unsigned, void **) = dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
  int (*name)(void *, char *, unsigned) = dlsym(library, "nvmlDeviceGetUUID");
  Word uuid[2];
  char text[96];
  CALL(cuDeviceGetUuid, P(uuid), 0);
  int result = init();
  if (result || (result = find(0, &gpu)) || (result = name(gpu, text, sizeof text))) return result;
  printf("%llx-%llx %s ", uuid[0], uuid[1], text);
  return 0;
}

static int perform(char *order) {
  char *equals = strchr(order, '=');
  size_t number = equals ? (*equals = 0, atol(equals + 1)) : 0;
  if (!strcmp(order, "use")) return use(number);
  if (!strcmp(order, "plain") || !strcmp(order, "pooled") || !strcmp(order, "mapped")) return allocate(order, number);
  if (!strcmp(order, "array")) return array(number);
  if (!strcmp(order, "verify")) return verify();
  if (!strcmp(order, "work")) return work(number);
  if (!strcmp(order, "burst")) return burst(number);
  if (!strcmp(order, "busy")) return busy();
  if (!strcmp(order, "begin")) return begin_capture();
  if (!strcmp(order, "end")) return end_capture();
  if (!strcmp(order, "outlive")) return outlive();
  if (!strcmp(order, "download")) return download();
  if (!strcmp(order, "stand") || !strcmp(order, "go")) return stand(*order == 's');
  if (!strcmp(order, "late")) return late(number);
  if (!strcmp(order, "handshake")) return handshake(number);
  if (!strcmp(order, "offer") || !strcmp(order, "accept")) return share(*order == 'o');
  if (!strcmp(order, "meet")) return meet(number);
  if (!strcmp(order, "counter")) return print_counter();
  if (!strcmp(order, "child")) return system(own_path);
  if (!strcmp(order, "exit")) exit(0);
  if (!strcmp(order, "ids")) return print_ids();
  if (!strcmp(order, "nvml")) return count_programs();
  if (!strcmp(order, "endless")) return launch(await, stream, held[0].address, pattern(0, 0) + held[0].added + 1);
  if (strcmp(order, "free")) abort();
  while (count && held[count - 1].plain) CALL(cuMemFree_v2, held[--count].address);
  return 0;
}

static int answer(int result) {
  printf(result ? "error %d\n" : "ok\n", result);
  fflush(stdout);
  return result;
}

int main(int argument_count, char **arguments) {
  char order[64];
  own_path = arguments[0];
  // Unbuffered, so that `busy` sees the next line come.
  setvbuf(stdin, NULL, _IONBF, 0);
  if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) return puts(dlerror()), 2;
  if (answer(start())) return 1;
  for (int i = 1; i < argument_count; i++) answer(perform(arguments[i]));
  while (argument_count == 1 && scanf("%63s", order) == 1) answer(perform(order));
  return 0;
}
