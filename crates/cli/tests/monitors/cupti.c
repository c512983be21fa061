// Uses CUPTI as a profiler does, with NVIDIA's own declarations, and prints "ok" if all records are right.
#include <cupti.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition)                                 \
  do {                                                   \
    if (!(condition)) {                                  \
      printf("line %d: not %s\n", __LINE__, #condition); \
      exit(1);                                           \
    }                                                    \
  } while (0)
#define OK(call) CHECK((call) == 0)

enum { LAUNCHES = 100, COPY_BYTES = 5 << 20, EXTERNAL_ID = 77 };

static const char PTX[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".entry bump(.param .u64 at) { .reg .u64 %a; ld.param.u64 %a, [at]; red.global.add.u32 [%a], 1; ret; }\n";

static int counts[CUPTI_ACTIVITY_KIND_COUNT], callbacks[2], has_buffers = 1;
static uint32_t stream_id, context_id, launch_ids[LAUNCHES];
static uint64_t began, last_end;

// A clock with a rate and a start of its own.
static uint64_t own_clock(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (now.tv_sec * 1000000000ull + now.tv_nsec) * 3 + 12345;
}

// The buffers are small, so that many are needed.
static void lend(uint8_t **buffer, size_t *size, size_t *max_records) {
  *buffer = has_buffers ? malloc(*size = 1000) : NULL;
  *max_records = 0;
}

// Two clocks can be compared only so closely, in ticks.
static void check_span(uint64_t start, uint64_t end) {
  const uint64_t tolerance = 30000;
  CHECK(began <= start && last_end <= start + tolerance && start <= end);
  last_end = end;
}

static void check(const CUpti_Activity *record) {
  int number = counts[record->kind]++;
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const CUpti_ActivityKernel9 *kernel = (const void *)record;
    CHECK(!strcmp(kernel->name, "bump") && kernel->correlationId == launch_ids[number]);
    CHECK(kernel->gridX == 2 && kernel->gridY == 3 && kernel->gridZ == 1 && kernel->blockX == 4 && kernel->blockZ == 5);
    CHECK(kernel->dynamicSharedMemory == 64 && kernel->registersPerThread > 0 && kernel->graphId == 0);
    CHECK(kernel->deviceId == 0 && kernel->contextId == context_id && kernel->streamId == stream_id);
    check_span(kernel->start, kernel->end);
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const CUpti_ActivityMemcpy5 *copy = (const void *)record;
    CHECK(copy->bytes == COPY_BYTES && copy->streamId == stream_id && copy->flags == CUPTI_ACTIVITY_FLAG_MEMCPY_ASYNC);
    CHECK(copy->copyKind == (number ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH : CUPTI_ACTIVITY_MEMCPY_KIND_HTOD));
    CHECK(copy->srcKind == (number ? CUPTI_ACTIVITY_MEMORY_KIND_DEVICE : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE));
    CHECK(copy->dstKind == (number ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE));
    check_span(copy->start, copy->end);
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const CUpti_ActivityMemset4 *fill = (const void *)record;
    CHECK(fill->value == 9 && fill->bytes == 40 && fill->memoryKind == CUPTI_ACTIVITY_MEMORY_KIND_DEVICE);
    CHECK(fill->streamId == stream_id && fill->flags == CUPTI_ACTIVITY_FLAG_MEMSET_ASYNC);
    check_span(fill->start, fill->end);
  } else if (record->kind == CUPTI_ACTIVITY_KIND_DRIVER) {
    const CUpti_ActivityAPI *call = (const void *)record;
    const char *name;
    OK(cuptiGetCallbackName(CUPTI_CB_DOMAIN_DRIVER_API, call->cbid, &name));
    CHECK(!strcmp(name, "cuLaunchKernel") == (call->cbid == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
    CHECK(call->processId == getpid() && call->threadId == syscall(SYS_gettid) && call->returnValue == CUDA_SUCCESS);
    CHECK(began <= call->start && call->start <= call->end);
  } else {
    const CUpti_ActivityExternalCorrelation *tie = (const void *)record;
    CHECK(record->kind == CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION);
    CHECK(tie->externalKind == CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM1 && tie->externalId == EXTERNAL_ID);
    CHECK(tie->correlationId == launch_ids[number]);
  }
}

static void take_back(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
  CUpti_Activity *record = NULL;
  CUptiResult result;
  while (!(result = cuptiActivityGetNextRecord(buffer, used, &record))) check(record);
  CHECK(result == CUPTI_ERROR_MAX_LIMIT_REACHED);
  free(buffer);
}

static void on_launch(void *argument, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *raw) {
  const CUpti_CallbackData *data = raw;
  const cuLaunchKernel_params *params = data->functionParams;
  CUcontext current;
  OK(cuCtxGetCurrent(&current));
  CHECK(argument == PTX && domain == CUPTI_CB_DOMAIN_DRIVER_API && id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel);
  CHECK(!strcmp(data->functionName, "cuLaunchKernel") && !strcmp(data->symbolName, "bump"));
  CHECK(data->context == current && data->contextUid == context_id);
  CHECK(params->gridDimY == 3 && params->sharedMemBytes == 64 && params->kernelParams && !params->extra);
  launch_ids[callbacks[data->callbackSite]++] = data->correlationId;
  if (data->callbackSite == CUPTI_API_ENTER) *data->correlationData = data->correlationId + 1000;
  if (data->callbackSite == CUPTI_API_EXIT) CHECK(*data->correlationData == data->correlationId + 1000);
}

int main(void) {
  CUpti_ActivityKind kinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
                                CUPTI_ACTIVITY_KIND_MEMSET, CUPTI_ACTIVITY_KIND_DRIVER,
                                CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION};
  CUpti_SubscriberHandle subscriber, second;
  CUcontext context;
  CUmodule module;
  CUfunction bump;
  CUstream stream;
  CUdeviceptr memory;
  unsigned *pinned, *pageable = calloc(1, COPY_BYTES);
  void *params[] = {&memory};
  uint64_t popped;
  size_t dropped;

  // A profiler may start before the program has used CUDA.
  OK(cuptiActivityRegisterTimestampCallback(own_clock));
  began = own_clock();
  OK(cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM));
  OK(cuptiActivityRegisterCallbacks(lend, take_back));
  for (int i = 0; i < 5; i++) OK(cuptiActivityEnable(kinds[i]));
  OK(cuptiSubscribe(&subscriber, on_launch, (void *)PTX));
  CHECK(cuptiSubscribe(&second, on_launch, NULL) == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED);
  OK(cuptiEnableCallback(1, subscriber, CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel));
  CHECK(cuptiActivityEnable(CUPTI_ACTIVITY_KIND_PC_SAMPLING) == CUPTI_ERROR_NOT_SUPPORTED);
  CHECK(cuptiEnableDomain(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API) == CUPTI_ERROR_NOT_SUPPORTED);
  CHECK(cuptiActivityFlushPeriod(10) == CUPTI_ERROR_NOT_SUPPORTED);

  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuCtxSetCurrent(context));
  OK(cuModuleLoadData(&module, PTX));
  OK(cuModuleGetFunction(&bump, module, "bump"));
  OK(cuStreamCreate(&stream, 0));
  OK(cuMemAlloc(&memory, COPY_BYTES));
  OK(cuMemAllocHost((void **)&pinned, COPY_BYTES));
  OK(cuptiGetContextId(context, &context_id));
  OK(cuptiGetStreamIdEx(context, stream, 0, &stream_id));

  OK(cuMemcpyHtoDAsync(memory, pageable, COPY_BYTES, stream));
  OK(cuMemsetD32Async(memory, 9, 10, stream));
  OK(cuptiActivityPushExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM1, EXTERNAL_ID));
  for (int i = 0; i < LAUNCHES; i++) OK(cuLaunchKernel(bump, 2, 3, 1, 4, 1, 5, 64, stream, params, NULL));
  OK(cuptiActivityPopExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM1, &popped));
  OK(cuMemcpyDtoHAsync(pinned, memory, COPY_BYTES, stream));
  OK(cuStreamSynchronize(stream));
  OK(cuptiActivityFlushAll(0));
  CHECK(popped == EXTERNAL_ID && pinned[0] == 9 + LAUNCHES * 120);
  CHECK(callbacks[CUPTI_API_ENTER] == LAUNCHES && callbacks[CUPTI_API_EXIT] == LAUNCHES);
  CHECK(counts[kinds[0]] == LAUNCHES && counts[kinds[1]] == 2 && counts[kinds[2]] == 1);
  CHECK(counts[kinds[3]] >= LAUNCHES + 4 && counts[kinds[4]] == LAUNCHES);
  OK(cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped));
  CHECK(dropped == 0);

  // Records for which the profiler has no buffer are counted.
  has_buffers = 0;
  OK(cuptiActivityDisable(CUPTI_ACTIVITY_KIND_DRIVER));
  for (int i = 0; i < 3; i++) OK(cuMemsetD32Async(memory, 9, 10, stream));
  OK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
  OK(cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped));
  CHECK(dropped == 3);

  has_buffers = 1;
  OK(cuptiFinalize());
  OK(cuLaunchKernel(bump, 1, 1, 1, 1, 1, 1, 0, stream, params, NULL));
  OK(cuStreamSynchronize(stream));
  OK(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
  CHECK(counts[kinds[0]] == LAUNCHES && callbacks[CUPTI_API_ENTER] == LAUNCHES);
  puts("ok");
}
