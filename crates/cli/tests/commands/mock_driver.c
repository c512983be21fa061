// Just enough of a driver and of NVML for a server to start on them. A test says at compile time what they need of
// the machine: TO_START and TO_COMPILE are conditions for cuInit and for loading PTX.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#ifndef TO_START
#define TO_START 1
#endif
#ifndef TO_COMPILE
#define TO_COMPILE 1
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
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuMemHostAlloc(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }
