// What a container loads as libcuda.so.1. It needs so little of a C library that it loads under any, and then loads
// the client and passes every call on with one jump. If that fails it says why, which CUDA's runtime would not.
// Most calls do not pass here, as cuGetProcAddress hands out the client's own functions.

#define CLIENT "/.outboard/client/lib/libcuda.so.1"
#define RTLD_NOW 2
#define CUDA_ERROR_STUB_LIBRARY 34

void *dlopen(const char *, int), *dlsym(void *, const char *);
char *dlerror(void);
int dprintf(int, const char *, ...);

static int refuse(void) { return CUDA_ERROR_STUB_LIBRARY; }

#if defined(__x86_64__)
#define JUMP(target) "jmp *" target "(%rip)"
#elif defined(__aarch64__)
#define JUMP(target) "adrp x16, " target "\nldr x16, [x16, :lo12:" target "]\nbr x16"
#endif

#define CALL(name)                                                                              \
  __attribute__((used, visibility("hidden"))) void *target_##name = refuse;                     \
  __asm__(".pushsection .text\n.balign 4\n.globl " #name "\n.type " #name ", %function\n" #name \
          ":\n" JUMP("target_" #name) "\n.popsection");
#include "calls.h"
#undef CALL

#define CALL(name) {#name, &target_##name},
static const struct {
  const char *name;
  void **target;
} calls[] = {
#include "calls.h"
};

__attribute__((constructor)) static void load_client(void) {
  void *client = dlopen(CLIENT, RTLD_NOW);
  if (!client) {
    dprintf(2,
            "outboard: this image's C library cannot load the client (%s); use an image with a recent glibc, "
            "such as Debian's or Ubuntu's\n",
            dlerror());
    return;
  }
  for (unsigned i = 0; i < sizeof calls / sizeof *calls; i++) {
    void *found = dlsym(client, calls[i].name);
    if (found) *calls[i].target = found;
  }
}
