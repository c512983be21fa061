// Plays NVIDIA's NVML on a server. Each answer is made from the call's inputs, so a test sees that they arrived.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned Word;

int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, Word room) { return snprintf(text, room, "123.45"), 0; }
int nvmlSystemGetNVMLVersion(char *text, Word room) { return snprintf(text, room, "13.123.45"), 0; }
int nvmlDeviceGetSerial(long gpu, char *text, Word room) { return snprintf(text, room, "serial-%ld", gpu), 0; }
int nvmlDeviceGetClockInfo(long gpu, Word clock, Word *out) { return clock > 3 ? 2 : (*out = gpu * 100 + clock, 0); }
int nvmlDeviceGetP2PStatus(long one, long other, Word kind, Word *out) {
  return *out = one * 100 + other * 10 + kind, 0;
}
int nvmlDeviceGetTemperatureV(long gpu, Word *heat) { return heat[2] = gpu * 40 + heat[1], 0; }
int nvmlDeviceSetPowerManagementLimit(void) { return 0; }
int nvmlDeviceGetFanSpeed(void) { _Exit(1); }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) {
  static long known;
  *gpu = ++known;
  return strlen(uuid) == 40 ? 0 : 2;
}

int nvmlDeviceGetSupportedMemoryClocks(long gpu, Word *count, Word *clocks) {
  Word room = *count;
  *count = 3;
  if (room < 3) return 7;
  for (int i = 0; i < 3; i++) clocks[i] = 6 + gpu + i;
  return 0;
}

int nvmlDeviceGetFieldValues(long gpu, int count, Word (*fields)[10]) {
  for (int i = 0; i < count; i++) fields[i][8] = gpu * fields[i][0] * 10 + fields[i][1];
  return 0;
}
