// Calls that the driver refuses without waiting, and that leave the context usable.
#pragma once

#include "steps.h"

// What refused calls are made on. None of them may change it.
struct Subjects {
  static constexpr int WORDS = 64;
  Word *device = on_device<Word>(WORDS);
  Word *host = pinned<Word>(WORDS);
  cudaArray_t array;
  cudaEvent_t untimed = new_event(cudaEventDisableTiming);
  CUfunction mix;
  // Requires blocks of 64 threads.
  CUfunction exact;
  // Has a frame that no thread can be given.
  CUfunction deep;

  Subjects() {
    const char *ptx = R"(
      .version 8.0
      .target sm_75
      .address_size 64
      .visible .entry exact() .reqntid 64, 1, 1 { ret; }
      .visible .entry deep(.param .u64 out, .param .u64 offset) {
        .local .align 4 .b8 frame[2097152];
        .reg .b64 %a<4>;
        .reg .b32 %v;
        ld.param.u64 %a0, [out];
        ld.param.u64 %a1, [offset];
        mov.u64 %a2, frame;
        add.u64 %a3, %a2, %a1;
        st.local.u32 [%a2], 1;
        st.local.u32 [%a3], 2;
        ld.local.u32 %v, [%a2];
        st.u32 [%a0], %v;
        ret;
      })";
    CUmodule module;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<Word>();
    MUST(D(cuModuleLoadData)(&module, ptx));
    MUST(D(cuModuleGetFunction)(&exact, module, "exact"));
    MUST(D(cuModuleGetFunction)(&deep, module, "deep"));
    MUST(cudaGetFuncBySymbol(&mix, (const void *)mix_kernel));
    MUST(cudaMallocArray(&array, &format, WORDS, 1));
  }
};

inline void make_refused_call(Dice &dice, Subjects &on, cudaStream_t stream) {
  const CUresult INVALID = CUDA_ERROR_INVALID_VALUE;
  Word zero = 0;
  size_t offset = 0;
  void *mix_params[] = {&on.device, &on.device, &zero, &zero};
  void *deep_params[] = {&on.device, &offset};
  auto launch = [&](CUfunction function, unsigned blocks, unsigned threads, unsigned shared_bytes, void **params) {
    return D(cuLaunchKernel)(function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, params, nullptr);
  };
  CUlaunchAttribute cluster = {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION};
  cluster.value.clusterDim = {2, 1, 1};
  CUlaunchConfig odd_grid = {3, 1, 1, 1, 1, 1, 0, stream, &cluster, 1};
  CUlaunchAttributeValue nothing = {};
  CUdeviceptr device = address(on.device);
  CUdeviceptr unused;
  float milliseconds;
  const size_t TOO_MANY = 4 * Subjects::WORDS + 64;
  switch (dice.below(20)) {
    case 0: FAILS(launch(on.mix, 1, 2048, 0, mix_params), INVALID); break;
    case 1: FAILS(launch(on.mix, 0, 1, 0, mix_params), INVALID); break;
    case 2: FAILS(launch(on.mix, 1, 1, 1 << 20, mix_params), INVALID); break;
    case 3: FAILS(launch(on.exact, 1, 2 + dice.below(62), 0, nullptr), INVALID); break;
    case 4: FAILS(launch(on.deep, 1, 1, 0, deep_params), INVALID); break;
    case 5:
      FAILS(D(cuLaunchCooperativeKernel)(on.mix, 1 << 20, 1, 1, 256, 1, 1, 0, stream, mix_params),
            CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
      break;
    case 6: FAILS(D(cuLaunchKernelEx)(&odd_grid, on.mix, mix_params, nullptr), CUDA_ERROR_INVALID_CLUSTER_SIZE); break;
    case 7: FAILS(D(cuMemsetD32Async)(device, 1, TOO_MANY, stream), INVALID); break;
    case 8: FAILS(D(cuMemsetD32Async)(device + 1, 1, 1, stream), INVALID); break;
    case 9: FAILS(D(cuMemsetD8Async)(4096, 1, 1, stream), INVALID); break;
    case 10: FAILS(D(cuMemcpyDtoDAsync)(device, device + 128, TOO_MANY, stream), INVALID); break;
    case 11: FAILS(D(cuMemcpyHtoAAsync)((CUarray)on.array, 128, on.host, 4 * Subjects::WORDS, stream), INVALID); break;
    case 12: FAILS(D(cuMemcpyAtoHAsync)(on.host, (CUarray)on.array, 128, 4 * Subjects::WORDS, stream), INVALID); break;
    case 13: FAILS(D(cuStreamWriteValue32)(stream, device + 1, 1, 0), INVALID); break;
    case 14: FAILS(D(cuStreamSetAttribute)(stream, CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &nothing), INVALID); break;
    case 15:
      FAILS(D(cuFuncSetAttribute)(on.mix, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 1 << 20), INVALID);
      break;
    case 16: FAILS(D(cuEventElapsedTime)(&milliseconds, on.untimed, on.untimed), CUDA_ERROR_INVALID_HANDLE); break;
    case 17:
      FAILS(D(cuEventRecordWithFlags)(on.untimed, stream, CU_EVENT_RECORD_EXTERNAL), CUDA_ERROR_ILLEGAL_STATE);
      break;
    case 18: FAILS(D(cuMemFreeAsync)(device + 4, stream), INVALID); break;
    case 19: FAILS(D(cuMemAlloc)(&unused, 0), INVALID); break;
  }
}
