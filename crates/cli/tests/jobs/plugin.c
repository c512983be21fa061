// With puppet.c, a plugin that uses CUDA and NVML while it is being loaded, as MPI's transports do.
#include <dlfcn.h>
#include <stdio.h>

int main(int, char **);

__attribute__((constructor)) static void loaded(void) {
  unsigned gpus = 0;
  void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  ((int (*)(void))dlsym(nvml, "nvmlInit_v2"))();
  ((int (*)(unsigned *))dlsym(nvml, "nvmlDeviceGetCount_v2"))(&gpus);
  printf("%u\n", gpus);
  main(4, (char *[]){"", "check", "use=1", "check"});
}
