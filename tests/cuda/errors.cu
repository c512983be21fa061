// Faults in kernels are sticky, and handles that name nothing are refused.

#include <assert.h>

#include "support/gpu.h"

static void expect_sticky(cudaError_t fault, int *device, cudaStream_t stream, cudaEvent_t event) {
  int host;
  void *block;
  FAILS(cudaDeviceSynchronize(), fault);
  FAILS(cudaDeviceSynchronize(), fault);
  FAILS(cudaStreamSynchronize(stream), fault);
  FAILS(cudaStreamQuery(stream), fault);
  FAILS(cudaEventQuery(event), fault);
  FAILS(cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost), fault);
  FAILS(cudaMalloc(&block, 16), fault);
  fill_kernel<<<1, 1>>>(device, 1, 0);
  FAILS(cudaGetLastError(), fault);
  EQ(GET(int, D(cuDeviceGetAttribute)(&out, CU_DEVICE_ATTRIBUTE_WARP_SIZE, 0)), 32);
}

template <class F> static void expect_fault(cudaError_t fault, F launch) {
  int *device = on_device(4);
  cudaStream_t stream = new_stream();
  cudaEvent_t event = new_event();
  load_kernels();
  OK(cudaEventRecord(event, stream));
  launch(device);
  expect_sticky(fault, device, stream, event);
}

// Not even a reset is sure to help afterwards: NVIDIA's driver may refuse the process a new context.
CASE(illegal_address) {
  expect_fault(cudaErrorIllegalAddress, [](int *) { fill(nullptr, 1, 0); });
}

CASE(misaligned_address) {
  expect_fault(cudaErrorMisalignedAddress, [](int *device) { fill((int *)((char *)device + 1), 1, 0); });
}

__global__ void trap() { __trap(); }

CASE(trap) {
  expect_fault(cudaErrorLaunchFailure, [](int *) { trap<<<1, 1>>>(); });
}

__global__ void insist(int answer) { assert(answer == 42); }

CASE(failed_assertion_is_printed) {
  insist<<<1, 1>>>(42);
  OK(cudaDeviceSynchronize());
  Capture errors(STDERR_FILENO);
  expect_fault(cudaErrorAssert, [](int *) { insist<<<1, 1>>>(41); });
  std::string said = errors.finish();
  EQ(count_of(said, "Assertion `answer == 42` failed"), 1);
  EQ(count_of(said, "errors.cu"), 1);
}

CASE(fault_reaches_a_program_that_only_polls) {
  cudaStream_t stream = new_stream();
  cudaEvent_t event = new_event();
  Gate gate(stream);
  fill(nullptr, 1, 0, stream);
  OK(cudaEventRecord(event, stream));
  gate.open();
  cudaError_t status;
  eventually([&] { return (status = cudaEventQuery(event)) != cudaErrorNotReady; });
  FAILS(status, cudaErrorIllegalAddress);
}

HELPER(fault) {
  fill(nullptr, 1, 0);
  FAILS(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
}

CASE(fault_stays_in_its_process) {
  int *device = on_device(4);
  fill(device, 4, 1);
  {
    Peer child({"fault"});
  }
  add(device, 4, 1);
  HOLDS(device, 4, 2 + i);
}

CASE(null_handles) {
  start_driver();
  CUgraphExec executable;
  float milliseconds;
  int value;
  FAILS(D(cuEventRecord)(nullptr, 0), CUDA_ERROR_INVALID_HANDLE);
  FAILS(D(cuEventQuery)(nullptr), CUDA_ERROR_INVALID_HANDLE);
  FAILS(D(cuEventSynchronize)(nullptr), CUDA_ERROR_INVALID_HANDLE);
  FAILS(D(cuEventDestroy)(nullptr), CUDA_ERROR_INVALID_HANDLE);
  FAILS(D(cuEventElapsedTime)(&milliseconds, nullptr, nullptr), CUDA_ERROR_INVALID_HANDLE);
  FAILS(D(cuStreamWaitEvent)(0, nullptr, 0), CUDA_ERROR_INVALID_HANDLE);
  FAILS(D(cuModuleUnload)(nullptr), CUDA_ERROR_INVALID_HANDLE);
  FAILS(D(cuFuncGetAttribute)(&value, CU_FUNC_ATTRIBUTE_NUM_REGS, nullptr), CUDA_ERROR_INVALID_HANDLE);
  FAILS(D(cuCtxDestroy)(nullptr), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuGraphDestroy)(nullptr), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuGraphInstantiate)(&executable, nullptr, 0), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuGraphLaunch)(nullptr, 0), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuMemPoolDestroy)(nullptr), CUDA_ERROR_INVALID_VALUE);
  EQ(value_at(on_device()), 0);
}

// NVIDIA's handles are pointers, and using a stale one may crash. Outboard must refuse it, and stay usable.
CASE(stale_and_invented_handles, "outboard") {
  start_driver();
  int *device = on_device(), step = 1;
  void *parameters[] = {&step};
  cudaStream_t stream = new_stream();
  cudaEvent_t event = new_event();
  auto module = GET(CUmodule, D(cuModuleLoad)(&out, built_path("sample.ptx").c_str()));
  auto function = GET(CUfunction, D(cuModuleGetFunction)(&out, module, "count"));
  auto context = GET(CUcontext, D(cuCtxCreate)(&out, nullptr, 0, 0));
  OK(D(cuCtxDestroy)(context));
  OK(cudaStreamDestroy(stream));
  OK(cudaEventDestroy(event));
  OK(D(cuModuleUnload)(module));
  // New objects must not bring the old names back to life.
  cudaEvent_t live_event = new_event();
  cudaStream_t live_stream = new_stream();

  constexpr CUresult REFUSED = CUDA_ERROR_INVALID_HANDLE;
  for (CUstream bad : {stream, (CUstream)live_event, (CUstream)0x12345678}) {
    FAILS(D(cuStreamSynchronize)(bad), REFUSED);
    FAILS(D(cuMemsetD32Async)(address(device), 1, 1, bad), REFUSED);
    FAILS(D(cuEventRecord)(live_event, bad), REFUSED);
    FAILS(D(cuStreamDestroy)(bad), REFUSED);
  }
  for (CUevent bad : {event, (CUevent)live_stream, (CUevent)0x12345678}) {
    FAILS(D(cuEventRecord)(bad, 0), REFUSED);
    FAILS(D(cuStreamWaitEvent)(0, bad, 0), REFUSED);
    FAILS(D(cuEventDestroy)(bad), REFUSED);
  }
  for (CUfunction bad : {function, (CUfunction)live_stream, (CUfunction)0x12345678})
    FAILS(D(cuLaunchKernel)(bad, 1, 1, 1, 1, 1, 1, 0, 0, parameters, nullptr), REFUSED);
  FAILS(D(cuModuleGetFunction)(&function, module, "count"), REFUSED);
  FAILS(D(cuModuleUnload)(module), REFUSED);
  TRUE(D(cuCtxDestroy)(context) != CUDA_SUCCESS);
  FAILS(D(cuCtxSetCurrent)((CUcontext)0x12345678), CUDA_ERROR_INVALID_CONTEXT);
  EQ(value_at(device), 0);
}
