// A process's life: fork, exec, exit, unloading the library, and the environment variables that the driver reads.

#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>

#include "support/gpu.h"

constexpr int N = 64;

static void compute(int first) {
  int *device = on_device(N);
  fill(device, N, first);
  HOLDS(device, N, first + i);
  OK(cudaFree(device));
}

HELPER(compute) { compute(5); }

// The child tries to overwrite and to free the parent's memory, and leaves through exit handlers.
static void parent_survives(pid_t (*make_child)(), bool child_calls) {
  int *device = on_device(N), *host = pinned(N);
  fill(device, N, 11);
  OK(cudaDeviceSynchronize());
  auto memset_32 = D(cuMemsetD32);
  auto release = D(cuMemFree);
  pid_t child = make_child();
  if (child == 0) {
    if (child_calls) {
      FAILS(memset_32(address(device), 0, N), CUDA_ERROR_NOT_INITIALIZED);
      FAILS(release(address(device)), CUDA_ERROR_NOT_INITIALIZED);
      FAILS(D(cuInit)(0), CUDA_ERROR_NOT_INITIALIZED);
    }
    exit(check::failures());
  }
  EQ(wait_for_exit(child), 0);
  add(device, N, 1);
  OK(cudaMemcpy(host, device, N * sizeof(int), cudaMemcpyDeviceToHost));
  EACH(N, host[i], 12 + i);
  compute(3);
}

static pid_t raw_clone() { return syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); }

CASE(forked_child_cannot_touch_the_parent) { parent_survives(fork, true); }

// No fork handler runs in such a child. NVIDIA promises nothing about it, so only Outboard is held to this.
CASE(cloned_child_cannot_touch_the_parent, "outboard") {
  parent_survives(raw_clone, false);
  parent_survives(raw_clone, true);
}

CASE(fork_before_initialising) {
  TRUE(GET(int, D(cuDriverGetVersion)(&out)) >= 13000);
  pid_t child = fork();
  compute(child ? 1 : 2);
  if (child == 0) exit(check::failures());
  EQ(wait_for_exit(child), 0);
}

// PyTorch counts devices through NVML, so that it can still fork.
CASE(fork_after_using_only_nvml) {
  void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  MUST(nvml ? 0 : -1);
  auto count = (int (*)(unsigned *))dlsym(nvml, "nvmlDeviceGetCount_v2");
  OK(((int (*)())dlsym(nvml, "nvmlInit_v2"))());
  unsigned before = GET(unsigned, count(&out));
  TRUE(before > 0);
  pid_t child = fork();
  if (child == 0) compute(2), exit(check::failures());
  EQ(wait_for_exit(child), 0);
  EQ(GET(unsigned, count(&out)), before);
}

CASE(the_loader_is_left_alone) {
  compute(1);
  void *libc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
  for (const char *name : {"malloc", "mmap", "fork", "malloc"}) TRUE(dlsym(RTLD_NEXT, name) == dlsym(libc, name));
}

CASE(spawned_program_has_its_own_session) {
  int *device = on_device(N);
  fill(device, N, 9);
  {
    Peer child({"compute"});
  }
  EQ(system("exit 3") >> 8, 3);
  HOLDS(device, N, 9 + i);
}

CASE(exec_starts_afresh) {
  compute(1);
  if (check::failures()) return;
  execl("/proc/self/exe", "process", "compute", nullptr);
  TRUE(!"exec failed");
}

static int *kept;
static CUcontext kept_context;

CASE(calls_from_exit_handlers) {
  // This one is registered before the driver starts, so it runs after whatever the driver registers.
  atexit([] {
    CUresult late = D(cuMemFree)(address(kept));
    TRUE(late == CUDA_SUCCESS || late == CUDA_ERROR_DEINITIALIZED);
  });
  kept_context = start_driver();
  kept = on_device(N);
  fill(kept, N, 4);
  atexit([] {
    EQ(GET(CUcontext, D(cuCtxGetCurrent)(&out)), kept_context);
    HOLDS(kept, N, 4 + i);
    compute(6);
  });
}

HELPER(exit_while_busy) {
  int *device = on_device(N);
  cudaStream_t stream = new_stream();
  for (int i = 0; i < 300; i++) add(device, N, 1, stream);
  OK(cudaMemcpyAsync(pinned(N), device, N * sizeof(int), cudaMemcpyDeviceToHost, stream));
  if (check::argument(0)) _exit(check::failures());
}

CASE(exit_with_work_outstanding) {
  {
    Peer orderly({"exit_while_busy"}), abrupt({"exit_while_busy", "abruptly"});
  }
  compute(2);
}

CASE(unload_and_load_again) {
  for (int round = 1; round <= 2; round++) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!TRUE(library)) return;
#define LOADED(function) ((decltype(&function))dlsym(library, SPELLING(function)))
    MUST(LOADED(cuInit)(0));
    OK(LOADED(cuCtxSetCurrent)(GET(CUcontext, LOADED(cuDevicePrimaryCtxRetain)(&out, 0))));
    auto word = GET(CUdeviceptr, LOADED(cuMemAlloc)(&out, 4));
    OK(LOADED(cuMemsetD32)(word, round, 1));
    EQ(GET(int, LOADED(cuMemcpyDtoH)(&out, word, 4)), round);
    OK(LOADED(cuDevicePrimaryCtxRelease)(0));
    EQ(dlclose(library), 0);
    // A thread that the library left behind would now run into unmapped code.
    sleep_ms(50);
  }
}

CASE(signals_do_not_break_waits) {
  struct sigaction action = {};
  action.sa_handler = [](int) {};
  sigaction(SIGUSR1, &action, nullptr);
  int *device = on_device(N);
  pthread_t waiter = pthread_self();
  Gate gate(0);
  fill(device, N, 8);
  Thread interrupter([&] {
    for (int i = 0; i < 30; i++) pthread_kill(waiter, SIGUSR1), kill(getpid(), SIGUSR1), sleep_ms(2);
    gate.open();
  });
  OK(cudaDeviceSynchronize());
  HOLDS(device, N, 8 + i);
}

static std::string uuid_of(int device) {
  auto uuid = GET(CUuuid, D(cuDeviceGetUuid)(&out, device));
  std::string text = "GPU";
  for (int i = 0; i < 16; i++) {
    char digits[4];
    snprintf(digits, sizeof digits, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x",
             (Byte)uuid.bytes[i]);
    text += digits;
  }
  return text;
}

// Arguments: the value of CUDA_VISIBLE_DEVICES, and the UUIDs of the devices that it should show.
HELPER(sees) {
  setenv("CUDA_VISIBLE_DEVICES", check::argument(0), 1);
  std::string seen = std::string(check::argument(0)) + " shows", expected = seen + check::argument(1);
  if (CUresult status = D(cuInit)(0)) {
    FAILS(status, CUDA_ERROR_NO_DEVICE);
  } else {
    for (int device = 0; device < GET(int, D(cuDeviceGetCount)(&out)); device++) seen += " " + uuid_of(device);
  }
  SAME_TEXT(seen.c_str(), expected.c_str());
}

static void expect_visible(const std::string &setting, std::initializer_list<int> devices) {
  std::string uuids;
  for (int device : devices) uuids += " " + uuid_of(device);
  Peer child({"sees", setting.c_str(), uuids.c_str()});
}

CASE(visible_devices) {
  MUST(D(cuInit)(0));
  expect_visible("0", {0});
  expect_visible("", {});
  expect_visible("-1", {});
  expect_visible("99,0", {});
  expect_visible("0,99", {0});
  expect_visible(uuid_of(0), {0});
  expect_visible(uuid_of(0).substr(0, 12), {0});
}

CASE(visible_devices_reorders, "all-gpus") {
  need_two_gpus();
  TRUE(uuid_of(0) != uuid_of(1));
  expect_visible("1", {1});
  expect_visible("1,0", {1, 0});
  expect_visible("1,-1,0", {1});
  expect_visible(uuid_of(1) + "," + uuid_of(0), {1, 0});
}

CASE(launch_blocking, "CUDA_LAUNCH_BLOCKING=1") {
  int *device = on_device(N);
  cudaStream_t stream = new_stream();
  fill(device, N, 1, stream);
  OK(cudaStreamQuery(stream));
  HOLDS(device, N, 1 + i);
  int *nowhere = nullptr, count = 1;
  void *parameters[] = {&nowhere, &count, &count};
  FAILS(cudaLaunchKernel((void *)fill_kernel, 1, 1, parameters, 0, stream), cudaErrorIllegalAddress);
}

CASE(eager_loading, "CUDA_MODULE_LOADING=EAGER") {
  compute(1);
  EQ(GET(CUmoduleLoadingMode, D(cuModuleGetLoadingMode)(&out)), CU_MODULE_EAGER_LOADING);
}
