// Just enough of a driver and of NVML for a server to start on them. A test says at compile time what they need of
// the machine: TO_START and TO_COMPILE are conditions for cuInit and for loading PTX. NVML lists the living processes
// in the file "holders", whose lines are an id and bytes, and adds PID_SHIFT to their ids as another namespace would.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#ifndef TO_START
#define TO_START 1
#endif
#ifndef TO_COMPILE
#define TO_COMPILE 1
#endif

#ifndef PID_SHIFT
#define PID_SHIFT 0
#endif

enum { OPERATING_SYSTEM = 304 };
static const size_t CARD_BYTES = 8ull << 30;

int cuInit(void) { return TO_START ? 0 : OPERATING_SYSTEM; }
int cuModuleLoadData(void) { return TO_COMPILE ? 0 : OPERATING_SYSTEM; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetName(char *name) { return strcpy(name, "Mock"), 0; }
int cuDeviceTotalMem_v2(size_t *total) { return *total = CARD_BYTES, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = *total = CARD_BYTES, 0; }
int cuDeviceGet(void) { return 0; }
int cuDeviceGetUuid_v2(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuMemHostAlloc(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }

int cuDevicePrimaryCtxRetain(void) {
  FILE *holders = fopen("holders", "a");
  if (holders) fprintf(holders, "%d %d\n", getpid(), 500 << 20), fclose(holders);
  return 0;
}

int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(void) { return 0; }
int nvmlSystemGetNVMLVersion(void) { return 0; }
int nvmlDeviceGetHandleByUUID(void) { return 0; }

int nvmlDeviceGetUtilizationRates(void *device, unsigned *percents) { return percents[0] = 37, percents[1] = 11, 0; }

struct Process {
  unsigned pid;
  unsigned long long bytes;
  unsigned instances[2];
};

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, struct Process *list) {
  FILE *holders = fopen("holders", "r");
  char path[32];
  for (*count = 0; fscanf(holders, "%u %llu", &list->pid, &list->bytes) == 2;) {
    sprintf(path, "/proc/%u", list->pid);
    list->pid += PID_SHIFT;
    if (!access(path, F_OK)) ++*count, ++list;
  }
  return fclose(holders);
}
