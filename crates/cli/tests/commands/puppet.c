// A CUDA program that does as it is told, by its arguments or else by lines on standard input, and answers each
// with one line. It loads libcuda.so.1 by name, so it needs no toolkit.
//
//   ids        each device's UUID and PCI id
//   use=N      makes device N current
//   memory     free and total MiB
//   hold=MIB   allocates, and keeps it
//   pin=MIB    allocates pinned memory, and keeps it until "unpin"; managed=MIB does so for managed memory
//   heap=MIB   sets the size of the device heap; stack=KIB sets that of each thread's stack
//   deep       runs a kernel that has 64 KiB of stack
//   share      prints an interprocess handle of memory that holds its process id; open=HANDLE prints what that holds
//   graphs=N   makes N empty graphs, and events=N makes N events
//   check      copies a pattern to the device and back; weights=MIB does so with that much, all of it labelled
//   _exit      ends at once, with no answer and no exit handlers
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *driver;
static int devices;

#define CALL(name, types, ...)                                      \
  do {                                                              \
    int result = ((int(*) types)dlsym(driver, #name))(__VA_ARGS__); \
    if (result) return result;                                      \
  } while (0)

typedef unsigned long long Address;

static int use(int device) {
  void *context;
  CALL(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
  CALL(cuCtxSetCurrent, (void *), context);
  return 0;
}

static int start(void) {
  CALL(cuInit, (unsigned), 0);
  CALL(cuDeviceGetCount, (int *), &devices);
  return use(0);
}

static int ids(void) {
  for (int device = 0; device < devices; device++) {
    unsigned char uuid[16];
    char bus[32];
    CALL(cuDeviceGetUuid_v2, (void *, int), uuid, device);
    CALL(cuDeviceGetPCIBusId, (char *, int, int), bus, sizeof bus, device);
    for (int i = 0; i < 16; i++) printf("%02x", uuid[i]);
    printf("/%s ", bus);
  }
  return 0;
}

static int check(void) {
  static unsigned sent[4096], received[4096];
  static unsigned next;
  Address address;
  for (int i = 0; i < 4096; i++) sent[i] = getpid() * 2654435761u + next++;
  CALL(cuMemAlloc_v2, (Address *, size_t), &address, sizeof sent);
  CALL(cuMemcpyHtoD_v2, (Address, void *, size_t), address, sent, sizeof sent);
  CALL(cuMemcpyDtoH_v2, (void *, Address, size_t), received, address, sizeof sent);
  CALL(cuMemFree_v2, (Address), address);
  return memcmp(sent, received, sizeof sent) ? -1 : 0;
}

static int weights(size_t len) {
  char *sent = malloc(len), *received = malloc(len);
  Address address;
  for (size_t at = 0; at < len; at += 16) memcpy(sent + at, "weights!", 8), memcpy(sent + at + 8, &at, 8);
  CALL(cuMemAlloc_v2, (Address *, size_t), &address, len);
  CALL(cuMemcpyHtoD_v2, (Address, void *, size_t), address, sent, len);
  CALL(cuMemcpyDtoH_v2, (void *, Address, size_t), received, address, len);
  return memcmp(sent, received, len) ? -1 : 0;
}

static int deep(void) {
  void *module, *function;
  CALL(cuModuleLoadData, (void **, char *), &module,
       ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry deep() { .local .b8 room[65536]; ret; }");
  CALL(cuModuleGetFunction, (void **, void *, char *), &function, module, "deep");
  CALL(cuLaunchKernel, (void *, int, int, int, int, int, int, int, void *, void *, void *), function, 1, 1, 1, 1, 1, 1,
       0, NULL, NULL, NULL);
  CALL(cuCtxSynchronize, (void));
  return 0;
}

typedef struct {
  unsigned char bytes[64];
} Handle;

static int share(void) {
  Address address;
  Handle handle;
  int pid = getpid();
  CALL(cuMemAlloc_v2, (Address *, size_t), &address, sizeof pid);
  CALL(cuMemcpyHtoD_v2, (Address, void *, size_t), address, &pid, sizeof pid);
  CALL(cuIpcGetMemHandle, (Handle *, Address), &handle, address);
  for (int i = 0; i < 64; i++) printf("%02x", handle.bytes[i]);
  printf(" ");
  return 0;
}

static int open_shared(const char *text) {
  Address address;
  Handle handle;
  int pid;
  for (int i = 0; i < 64; i++) sscanf(text + 2 * i, "%2hhx", &handle.bytes[i]);
  CALL(cuIpcOpenMemHandle_v2, (Address *, Handle, unsigned), &address, handle, 1);
  CALL(cuMemcpyDtoH_v2, (void *, Address, size_t), &pid, address, sizeof pid);
  printf("%d ", pid);
  return 0;
}

static int set_limit(int which, size_t value) {
  CALL(cuCtxSetLimit, (int, size_t), which, value);
  return 0;
}

static int perform(const char *order) {
  static void *pinned;
  size_t number, free_bytes, total_bytes;
  Address address;
  if (!strcmp(order, "ids")) return ids();
  if (!strcmp(order, "check")) return check();
  if (!strcmp(order, "_exit")) _exit(0);
  if (sscanf(order, "weights=%zu", &number) == 1) return weights(number << 20);
  if (sscanf(order, "use=%zu", &number) == 1) return use(number);
  if (sscanf(order, "hold=%zu", &number) == 1) {
    CALL(cuMemAlloc_v2, (Address *, size_t), &address, number << 20);
    CALL(cuCtxSynchronize, (void));
    return 0;
  }
  if (sscanf(order, "pin=%zu", &number) == 1) {
    CALL(cuMemHostAlloc, (void **, size_t, unsigned), &pinned, number << 20, 0);
    return 0;
  }
  if (!strcmp(order, "unpin")) {
    CALL(cuMemFreeHost, (void *), pinned);
    return 0;
  }
  if (sscanf(order, "managed=%zu", &number) == 1) {
    CALL(cuMemAllocManaged, (Address *, size_t, unsigned), &address, number << 20, 1);
    return 0;
  }
  if (!strcmp(order, "deep")) return deep();
  if (!strcmp(order, "share")) return share();
  if (!strncmp(order, "open=", 5)) return open_shared(order + 5);
  if (sscanf(order, "heap=%zu", &number) == 1) return set_limit(2, number << 20);
  if (sscanf(order, "stack=%zu", &number) == 1) return set_limit(0, number << 10);
  if (sscanf(order, "graphs=%zu", &number) == 1) {
    for (void *graph; number--;) CALL(cuGraphCreate, (void **, unsigned), &graph, 0);
    return 0;
  }
  if (sscanf(order, "events=%zu", &number) == 1) {
    for (void *event; number--;) CALL(cuEventCreate, (void **, unsigned), &event, 0);
    return check();
  }
  if (strcmp(order, "memory")) abort();
  CALL(cuMemGetInfo_v2, (size_t *, size_t *), &free_bytes, &total_bytes);
  printf("%zu %zu ", free_bytes >> 20, total_bytes >> 20);
  return 0;
}

static int answer(int result) {
  printf(result ? "error %d\n" : "ok\n", result);
  fflush(stdout);
  return result;
}

int main(int count, char **arguments) {
  char order[64];
  if (!(driver = dlopen("libcuda.so.1", RTLD_NOW))) return puts(dlerror()), 2;
  if (answer(start())) return 1;
  for (int i = 1; i < count; i++) answer(perform(arguments[i]));
  while (count == 1 && scanf("%63s", order) == 1) answer(perform(order));
  return 0;
}
