// System calls for the mock driver to make in the sandbox. Each condition names the check that does not hold.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CHECK(condition) \
  if (!(condition)) return fprintf(stderr, "mock driver: not so: %s\n", #condition), 0
#define WORKS(call) CHECK((long)(call) != -1)
#define REFUSED(call) CHECK((long)(call) == -1 && errno == EACCES)

static void *name_thread(void *unused) { return (void *)(long)pthread_setname_np(pthread_self(), "cuda-EvtHandlr"); }

// The kinds of call that NVIDIA's driver makes.
static int acts_like_a_driver(void) {
  struct sysinfo machine;
  WORKS(sysinfo(&machine));
  CHECK(fopen("/proc/sys/vm/mmap_min_addr", "r") && fopen("/proc/self/maps", "r") && fopen("/proc/cpuinfo", "r"));

  cpu_set_t cpus;
  pthread_attr_t attributes;
  pthread_t thread;
  void *failure;
  WORKS(sched_getaffinity(0, sizeof cpus, &cpus));
  CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus));
  CHECK(!pthread_create(&thread, &attributes, name_thread, NULL) && !pthread_join(thread, &failure) && !failure);
  WORKS(poll(&(struct pollfd){eventfd(1, EFD_CLOEXEC), POLLIN}, 1, 1000));

  int memory = memfd_create("memory", MFD_CLOEXEC);
  WORKS(ftruncate(memory, 4096));
  void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
  WORKS(madvise(page, 4096, MADV_DONTFORK));
  // A kernel or a container may have no NUMA calls, which is another error.
  CHECK(!syscall(SYS_get_mempolicy, NULL, NULL, 0, NULL, 0) || errno != EACCES);
  CHECK(!syscall(SYS_mbind, page, 4096, 0, NULL, 0, 0) || errno != EACCES);
  CHECK(!syscall(SYS_move_pages, 0, 0, NULL, NULL, NULL, 0) || errno != EACCES);

  struct sockaddr_un address = {AF_UNIX};
  int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  sprintf(address.sun_path + 1, "mock-uvmfd-%d", getpid());
  WORKS(bind(listener, (void *)&address, sizeof address));
  WORKS(listen(listener, 1));

  if (!getenv("CUDA_CACHE_PATH")) return 1;
  int cache = open(getenv("CUDA_CACHE_PATH"), O_PATH);
  WORKS(mkdirat(cache, "a", 0700));
  int code = openat(cache, "a/new", O_RDWR | O_CREAT | O_TRUNC, 0600);
  WORKS(flock(code, LOCK_EX));
  WORKS(lockf(code, F_LOCK, 0));
  WORKS(renameat(cache, "a/new", cache, "a/code"));
  WORKS(unlinkat(cache, "a/code", 0));
  WORKS(unlinkat(cache, "a", AT_REMOVEDIR));
  return 1;
}

// Calls that no driver needs. Each is aimed at the worker's own files and sockets, where only the filter refuses it.
static int is_refused_the_rest(void) {
  if (!getenv("CUDA_CACHE_PATH")) return 1;
  char path[4096];
  snprintf(path, sizeof path, "%s/own", getenv("CUDA_CACHE_PATH"));
  int file = open(path, O_RDWR | O_CREAT, 0600), pair[2], pid = getpid();
  WORKS(file);
  REFUSED(setxattr(path, "user.a", "", 0, 0));
  REFUSED(fsetxattr(file, "user.a", "", 0, 0));
  REFUSED(utimensat(AT_FDCWD, path, NULL, 0));
  REFUSED(open(path, O_RDONLY | O_TRUNC));
  WORKS(unlink(path));
  REFUSED(symlink("own", path));

  struct sockaddr_un address = {AF_UNIX, "\0nowhere"};
  REFUSED(socket(AF_UNIX, SOCK_DGRAM, 0));
  REFUSED(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
  WORKS(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
  WORKS(send(pair[0], "a", 1, 0));
  REFUSED(sendto(pair[0], "a", 1, 0, (void *)&address, sizeof address));
  REFUSED(fcntl(pair[0], F_SETOWN, pid));
  REFUSED(ioctl(pair[0], FIOSETOWN, &pid));
  REFUSED(prctl(PR_SET_DUMPABLE, 1));
  REFUSED(prctl(PR_SET_PDEATHSIG, SIGTERM));
  REFUSED(syscall(SYS_personality, 0xffffffff));
  return 1;
}
