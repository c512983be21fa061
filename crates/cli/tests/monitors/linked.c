// Plays NVIDIA's NVML on a server whose GPUs each have three active NVLinks to a switch, and one that is not active.
#include <stdio.h>

typedef unsigned Word;

int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, Word room) { return snprintf(text, room, "123.45"), 0; }
int nvmlSystemGetNVMLVersion(char *text, Word room) { return snprintf(text, room, "13.123.4"), 0; }
int nvmlDeviceGetTemperature(long gpu, Word sensor, Word *out) { return *out = 40 + gpu, 0; }
int nvmlDeviceGetNvLinkState(long gpu, Word link, Word *active) { return link > 3 ? 2 : (*active = link != 1, 0); }
int nvmlDeviceGetNvLinkRemoteDeviceType(long gpu, Word link, Word *type) { return *type = 2, 0; }
int nvmlDeviceGetTopologyCommonAncestor(long one, long other, Word *level) { return *level = 30, 0; }

// The third GPU's switch is not that of the first two.
int nvmlDeviceGetP2PStatus(long one, long other, Word kind, Word *status) {
  return *status = one == 3 || other == 3 ? 5 : 0, 0;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) {
  static long known;
  return *gpu = ++known, 0;
}
