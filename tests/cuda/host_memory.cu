// Pinned, registered, mapped and managed memory: host and device see each other's stores where CUDA says so.

#include <sched.h>
#include <sys/mman.h>

#include <atomic>

#include "support/gpu.h"
#include "support/rounds.h"

constexpr int N = 3000;
constexpr size_t BYTES = N * sizeof(int);

static int *mapped(void *host) { return (int *)GET(void *, cudaHostGetDevicePointer(&out, host, 0)); }

static int *fresh_pages(size_t size) {
  return (int *)mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

// Host and device take turns to change every value.
static void take_turns(int *host, int *device) {
  for (int i = 0; i < N; i++) host[i] = i;
  for (int round = 1; round <= 3; round++) {
    add(device, N, 10);
    OK(cudaDeviceSynchronize());
    EACH(N, host[i]++, i + round * 11 - 1);
  }
}

CASE(system_calls_reach_pinned_and_managed_memory) {
  constexpr size_t SIZE = MiB + 100;
  auto bytes = pattern(SIZE);
  int file = scratch_file();
  EQ(write(file, bytes.data(), SIZE), SIZE);
  Byte *fresh, *device = on_device<Byte>(SIZE);
  MUST(cudaMallocHost(&fresh, SIZE));
  EQ(pread(file, fresh, SIZE, 0), SIZE);
  OK(cudaMemcpy(device, fresh, SIZE, cudaMemcpyHostToDevice));
  SAME_BYTES(download(device, SIZE).data(), bytes.data(), SIZE);

  int *unified = managed(N), written[N];
  fill(unified, N, 5);
  OK(cudaDeviceSynchronize());
  EQ(pwrite(file, unified, BYTES, 0), BYTES);
  EQ(pread(file, written, BYTES, 0), BYTES);
  EACH(N, written[i], 5 + i);
  // The kernel must notice what the system call stored, too.
  EQ(pread(file, unified, BYTES - 4, 4), BYTES - 4);
  copy_by_kernel((int *)device, unified, N - 1);
  HOLDS(device, N - 1, 6 + i);
}

struct Sum {
  int count, *a, *b;
};

__global__ void sum_into_b(Sum *sum) {
  for (int i = threadIdx.x; i < sum->count; i += blockDim.x) sum->b[i] += sum->a[i];
}

CASE(managed_memory_with_inner_pointers) {
  Sum *sum = managed<Sum>();
  *sum = {N, managed(N), managed(N)};
  for (int i = 0; i < N; i++) sum->a[i] = i, sum->b[i] = 2 * i;
  sum_into_b<<<1, 64>>>(sum);
  OK(cudaDeviceSynchronize());
  EACH(N, sum->b[i], 3 * i);
  take_turns(sum->a, sum->a);
  OK(cudaFree(sum->a));
  FAILS(cudaFree(sum->a), cudaErrorInvalidValue);
}

CASE(managed_memory_in_copies_and_memsets) {
  int *first = managed(N), *second = managed(N), *device = on_device(N);
  cudaStream_t stream = new_stream();
  for (int i = 0; i < N; i++) first[i] = i;
  OK(cudaMemcpyAsync(device, first, BYTES, cudaMemcpyDefault, stream));
  add(device, N, 1, stream);
  OK(cudaMemcpyAsync(second, device, BYTES, cudaMemcpyDeviceToDevice, stream));
  add(second, N, 1, stream);
  OK(cudaMemsetAsync(first, 0, BYTES / 2, stream));
  HOLDS(second, N, i + 2);
  OK(cudaStreamSynchronize(stream));
  EACH(N, second[i], i + 2);
  EACH(N, first[i], i < N / 2 ? 0 : i);
}

CASE(managed_hints_keep_the_data) {
  int *values = managed(N);
  cudaStream_t stream = new_stream();
  cudaMemLocation gpu = {cudaMemLocationTypeDevice, 0}, cpu = {cudaMemLocationTypeHost, 0};
  for (int i = 0; i < N; i++) values[i] = i;
  OK(cudaStreamAttachMemAsync(stream, values, 0, cudaMemAttachSingle));
  OK(cudaMemAdvise(values, BYTES, cudaMemAdviseSetReadMostly, gpu));
  EQ(GET(int, cudaMemRangeGetAttribute(&out, sizeof out, cudaMemRangeAttributeReadMostly, values, BYTES)), 1);
  // CUDA offers prefetching only where this attribute is set.
  bool prefetch = attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS);
  if (prefetch) OK(cudaMemPrefetchAsync(values, BYTES, gpu, 0, stream));
  add(values, N, 4, stream);
  if (prefetch) OK(cudaMemPrefetchAsync(values, BYTES, cpu, 0, stream));
  OK(cudaStreamSynchronize(stream));
  EACH(N, values[i], i + 4);
  FAILS(cudaMemAdvise(on_device(N), BYTES, cudaMemAdviseSetReadMostly, gpu), cudaErrorInvalidValue);
}

CASE(download_then_upload_through_one_buffer) {
  constexpr size_t SIZE = 12 * MiB;
  auto bytes = pattern(SIZE);
  Byte *first = upload(bytes), *second = on_device<Byte>(SIZE), *staging = pinned<Byte>(SIZE);
  cudaStream_t stream = new_stream(), other = new_stream();
  OK(cudaMemcpyAsync(staging, first, SIZE, cudaMemcpyDeviceToHost, stream));
  OK(cudaMemcpyAsync(second, staging, SIZE, cudaMemcpyHostToDevice, stream));
  OK(cudaStreamSynchronize(stream));
  SAME_BYTES(download(second, SIZE).data(), bytes.data(), SIZE);

  // Again across two streams, with a download that covers only the middle of the upload.
  cudaEvent_t downloaded = new_event();
  memset(staging, 1, SIZE);
  Gate gate(stream);
  OK(cudaMemcpyAsync(staging + 1001, first, 5000, cudaMemcpyDeviceToHost, stream));
  OK(cudaEventRecord(downloaded, stream));
  OK(cudaStreamWaitEvent(other, downloaded));
  OK(cudaMemcpyAsync(second, staging, 9000, cudaMemcpyHostToDevice, other));
  gate.open();
  auto result = download(second, 9000);
  EACH(9000, result[i], i < 1001 || i >= 6001 ? 1 : bytes[i - 1001]);
}

CASE(pinned_addresses_are_device_addresses) {
  int *host = pinned(N), *device = on_device(N);
  auto attributes = GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, host + 5));
  EQ(attributes.type, cudaMemoryTypeHost);
  EQ(attributes.hostPointer, host + 5);
  EQ(attributes.devicePointer, host + 5);
  for (int i = 0; i < N; i++) host[i] = i;
  OK(D(cuMemcpy)(address(device), address(host), BYTES));
  add(device, N, 1);
  OK(D(cuMemcpy)(address(host), address(device), BYTES));
  OK(cudaDeviceSynchronize());
  EACH(N, host[i], i + 1);
  // A kernel may be given the address although nobody asked for a device pointer.
  int *unasked = pinned(N);
  take_turns(unasked, unasked);
}

CASE(mapped_memory) {
  for (unsigned flags :
       {cudaHostAllocMapped, cudaHostAllocMapped | cudaHostAllocPortable | cudaHostAllocWriteCombined}) {
    int *host = pinned(N, flags);
    EQ(GET(unsigned, cudaHostGetFlags(&out, host)), flags);
    EQ(mapped(host + 7), mapped(host) + 7);
    take_turns(host, mapped(host));
    OK(cudaFreeHost(host));
    FAILS(cudaFreeHost(host), cudaErrorInvalidValue);
  }
  void *pointer;
  int ordinary;
  FAILS(cudaHostGetDevicePointer(&pointer, &ordinary, 0), cudaErrorInvalidValue);
  FAILS(D(cuMemHostAlloc)(&pointer, 64, 0x80), CUDA_ERROR_INVALID_VALUE);
}

CASE(kernel_output_feeds_an_upload) {
  int *host = pinned(N, cudaHostAllocMapped), *device = on_device(N);
  cudaStream_t stream = new_stream();
  fill(mapped(host), N, 30, stream);
  OK(cudaMemcpyAsync(device, host, BYTES, cudaMemcpyHostToDevice, stream));
  HOLDS(device, N, 30 + i);
  // And the other way round.
  add(device, N, 5, stream);
  OK(cudaMemcpyAsync(host, device, BYTES, cudaMemcpyDeviceToHost, stream));
  add(mapped(host), N, 100, stream);
  OK(cudaStreamSynchronize(stream));
  EACH(N, host[i], 135 + i);
}

__global__ void set_even_bytes(Byte *bytes) { bytes[2 * threadIdx.x] = 1; }

CASE(neighbouring_stores_of_both_sides_survive) {
  Byte *host = pinned<Byte>(256, cudaHostAllocMapped);
  set_even_bytes<<<1, 128>>>((Byte *)mapped(host));
  for (int i = 1; i < 256; i += 2) host[i] = 2;
  OK(cudaDeviceSynchronize());
  EACH(256, host[i], 1 + i % 2);
}

CASE(running_kernel_and_host_poll_each_other) {
  volatile int *words = pinned(3, cudaHostAllocMapped);
  int *device = mapped((void *)words);
  await_kernel<<<1, 1>>>(device, device + 1, device + 2);
  TRUE(eventually([&] { return words[0] == 1; }));
  words[1] = 77;
  TRUE(eventually([&] { return words[2] != 0; }));
  EQ(words[2], 77);
  OK(cudaDeviceSynchronize());
}

CASE(flags_work_in_allocations_of_any_size) {
  for (int count : {MiB / 16, 4 * MiB}) {
    volatile int *words = pinned(count, cudaHostAllocMapped) + count / 2;
    int *device = mapped((void *)words);
    await_kernel<<<1, 1>>>(device, device + 1, device + 2);
    TRUE(eventually([&] { return words[0] == 1; }));
    words[1] = 77;
    // This is the kernel's last store, and nothing waits for the kernel.
    TRUE(eventually([&] { return words[2] != 0; }));
    EQ(words[2], 77);
    OK(cudaDeviceSynchronize());
  }
}

constexpr int ROUNDS = 12, STRIDE = 997;

// In each round, waits for the host's flag, answers the host's data with data of its own, and sets its own flag.
__global__ void answer_rounds(volatile int *request, volatile int *answer, volatile int *data, int count) {
  for (int round = 1; round <= ROUNDS; round++) {
    for (int tries = 0; *request != round; tries++, __nanosleep(100000))
      if (tries == 10000 * PATIENCE_S) return;
    __threadfence_system();
    for (int i = 0; i < count; i += STRIDE) data[i] = -data[i];
    __threadfence_system();
    *answer = round;
  }
}

static void ask_rounds(volatile int *flags, volatile int *data, int count) {
  answer_rounds<<<1, 1>>>(flags, flags + 1, data, count);
  ask_and_check(flags, data, count, STRIDE, ROUNDS);
}

CASE(data_arrives_before_a_flag_in_a_smaller_allocation) {
  constexpr int COUNT = MiB / 2;
  int *earlier_flags = pinned(2, cudaHostAllocMapped), *data = pinned(COUNT, cudaHostAllocMapped);
  ask_rounds(earlier_flags, data, COUNT);
  ask_rounds(pinned(2, cudaHostAllocMapped), data, COUNT);
}

CASE(data_arrives_before_a_flag_that_follows_it) {
  for (int count : {1500, int(MiB / 2)}) {
    int *data = pinned(count + 2, cudaHostAllocMapped);
    ask_rounds(data + count, data, count);
  }
}

static int *registered(size_t size) {
  int *host = fresh_pages(size);
  MUST(cudaHostRegister(host, size, cudaHostRegisterMapped));
  return host;
}

CASE(buffer_filled_behind_a_flag_is_uploaded_as_filled) {
  volatile int *words = pinned(3, cudaHostAllocMapped);
  int *flags = mapped((void *)words), *device = on_device(N), first = 0;
  cudaStream_t polling = new_stream(cudaStreamNonBlocking), following = new_stream(cudaStreamNonBlocking);
  auto event = GET(cudaEvent_t, cudaEventCreate(&out));
  load_kernels();
  for (int *buffer : {pinned(N), registered(BYTES)}) {
    for (cudaStream_t stream : {polling, following}) {
      first += 100;
      words[0] = words[1] = 0;
      await_kernel<<<1, 1, 0, polling>>>(flags, flags + 1, flags + 2);
      OK(cudaEventRecord(event, polling));
      OK(cudaStreamWaitEvent(following, event));
      OK(cudaMemcpyAsync(device, buffer, BYTES, cudaMemcpyHostToDevice, stream));
      for (int i = 0; i < N; i++) buffer[i] = first + i;
      std::atomic_thread_fence(std::memory_order_seq_cst);
      words[1] = 1;
      OK(cudaDeviceSynchronize());
      EQ(words[2], 1);
      HOLDS(device, N, first + i);
    }
  }
}

static int *counted_up(int *values) {
  for (int i = 0; i < N; i++) values[i] = i;
  return values;
}

CASE(pinned_memory_is_found_through_an_uploaded_pointer) {
  int *a = pinned(N), *b = on_device(N);
  OK(cudaMemcpy(b, a, BYTES, cudaMemcpyHostToDevice));
  sum_into_b<<<1, 64>>>(upload(std::vector<Sum>{{N, counted_up(a), b}}));
  HOLDS(b, N, i);
}

CASE(pointer_is_found_in_a_large_upload_that_is_not_aligned) {
  // Only the larger one is searched by several threads.
  for (size_t size : {9 * MiB, 36 * MiB}) {
    std::vector<Byte> bytes(size);
    Byte *device = on_device<Byte>(size);
    for (int *a : {pinned(N), registered(BYTES)}) {
      Sum sum = {N, counted_up(a), on_device(N)};
      fill(sum.b, N, 5);
      memcpy(&bytes[size - 3 * MiB], &sum, sizeof sum);
      OK(cudaMemcpy(device + 3, bytes.data() + 3, size - 3, cudaMemcpyHostToDevice));
      sum_into_b<<<1, 64>>>((Sum *)(device + size - 3 * MiB));
      HOLDS(sum.b, N, 5 + 2 * i);
    }
  }
}

struct Link {
  Link *next;
  int value;
};

__global__ void double_values(Link *link) {
  for (; link; link = link->next) link->value *= 2;
}

CASE(pinned_memory_is_found_through_a_chain_of_pointers) {
  for (Link *head : {pinned<Link>(1), managed<Link>(MiB / sizeof(Link))}) {
    std::vector<Link *> links = {head};
    for (int i = 1; i < 20; i++) links.push_back(links.back()->next = pinned<Link>(1));
    for (int i = 0; i < 20; i++) links[i]->value = i;
    double_values<<<1, 1>>>(head);
    OK(cudaDeviceSynchronize());
    EACH(20, links[i]->value, 2 * i);
  }
}

// The pointer is found only as the kernel is launched, when the download has been queued and has not run.
CASE(copies_keep_their_order_around_a_kernel_that_follows_a_stored_pointer) {
  cudaStream_t stream = new_stream(cudaStreamNonBlocking);
  int *source = on_device(N), *result = on_device(N);
  fill(source, N, 7, stream);
  for (Sum *sum : {pinned<Sum>(), managed<Sum>(MiB)}) {
    *sum = {0, nullptr, nullptr};
    sum_into_b<<<1, 64, 0, stream>>>(sum);
    OK(cudaStreamSynchronize(stream));

    int *downloaded = pinned(N), *total = pinned(N);
    *sum = {N, downloaded, total};
    Gate gate(stream);
    OK(cudaMemcpyAsync(downloaded, source, BYTES, cudaMemcpyDeviceToHost, stream));
    sum_into_b<<<1, 64, 0, stream>>>(sum);
    gate.open();
    OK(cudaStreamSynchronize(stream));
    EACH(N, total[i], 7 + i);

    int *uploaded = counted_up(pinned(N));
    *sum = {N, source, uploaded};
    sum_into_b<<<1, 64, 0, stream>>>(sum);
    OK(cudaMemcpyAsync(result, uploaded, BYTES, cudaMemcpyHostToDevice, stream));
    OK(cudaStreamSynchronize(stream));
    HOLDS(result, N, 7 + 2 * i);
  }
}

// While a kernel runs, the pointer may be found before the launch that needs it, and after the download was queued.
CASE(pointer_that_is_stored_behind_a_queued_download_is_followed) {
  cudaStream_t stream = new_stream(cudaStreamNonBlocking), other = new_stream(cudaStreamNonBlocking);
  int *source = on_device(N), *downloaded = pinned(N), *total = pinned(N);
  volatile int *words = pinned(3, cudaHostAllocMapped);
  int *flags = mapped((void *)words);
  Sum *sum = pinned<Sum>();
  *sum = {0, nullptr, nullptr};
  fill(source, N, 7, stream);
  sum_into_b<<<1, 64, 0, stream>>>(sum);
  OK(cudaStreamSynchronize(stream));
  await_kernel<<<1, 1, 0, other>>>(flags, flags + 1, flags + 2);
  TRUE(eventually([&] { return words[0] == 1; }));

  Gate gate(stream);
  OK(cudaMemcpyAsync(downloaded, source, BYTES, cudaMemcpyDeviceToHost, stream));
  *sum = {N, downloaded, total};
  words[1] = 1;
  TRUE(eventually([&] { return words[2] == 1; }));
  sum_into_b<<<1, 64, 0, stream>>>(sum);
  gate.open();
  OK(cudaDeviceSynchronize());
  EACH(N, total[i], 7 + i);
}

// Programs do this without looking at the attribute that allows it.
CASE(registered_memory_by_its_host_pointer) {
  int *pages = fresh_pages(MiB), *host = pages + 25, *device = on_device(N);
  for (int round = 0; round < 2; round++) {
    host[-1] = host[N] = -7;
    MUST(cudaHostRegister(host, BYTES, cudaHostRegisterMapped));
    take_turns(host, host);
    take_turns(host, mapped(host));
    OK(cudaMemcpy(device, host, BYTES, cudaMemcpyHostToDevice));
    HOLDS(device, N, i + 33);
    OK(cudaHostUnregister(host));
    TRUE(host[-1] == -7 && host[N] == -7);
  }
}

// The server's page would hold only the first range's bytes.
CASE(host_pointers_of_two_ranges_in_one_page_are_refused, "outboard") {
  int *first = fresh_pages(MiB), *second = first + N;
  MUST(cudaHostRegister(first, BYTES, cudaHostRegisterMapped));
  MUST(cudaHostRegister(second, BYTES, cudaHostRegisterMapped));
  take_turns(first, first);
  double_values<<<1, 1>>>((Link *)second);
  FAILS(cudaGetLastError(), cudaErrorNotSupported);
  take_turns(second, mapped(second));
}

CASE(small_mapped_memory_is_found_through_a_stored_pointer) {
  int *a = pinned(64, cudaHostAllocMapped), *b = on_device(64);
  for (int i = 0; i < 64; i++) a[i] = i;
  sum_into_b<<<1, 64>>>(upload(std::vector<Sum>{{64, a, b}}));
  HOLDS(b, 64, i);
}

// Where it can, Outboard compares only the pages that have been written.
CASE(scattered_stores_to_large_managed_memory) {
  constexpr int COUNT = 4 * MiB + 3, PLACES[] = {0, 1023, 600000, COUNT - 2};
  int *memory = managed(COUNT), *seen = on_device(2), file = scratch_file();
  for (int round = 1; round <= 6; round++) {
    EQ(pwrite(file, &round, 4, 0), 4);
    // Two rounds in the middle leave the page alone that the others write.
    for (int place : PLACES) {
      if (place == 600000 && round / 2 == 1) continue;
      memory[place] = round + place;
      EQ(pread(file, memory + place + 1, 4, 0), 4);
      add(memory + place, 2, 100);
      copy_by_kernel(seen, memory + place, 2);
      HOLDS(seen, 2, 100 + round + (i ? 0 : place));
      OK(cudaDeviceSynchronize());
      EQ(memory[place + 1], 100 + round);
    }
  }
}

CASE(registered_memory) {
  // It starts and ends inside a page, and the bytes beside it are the program's own.
  int *pages = fresh_pages(MiB), *host = pages + 25, *device = on_device(N);
  host[-1] = host[N] = -7;
  for (int i = 0; i < N; i++) host[i] = 2 * i;
  MUST(cudaHostRegister(host, BYTES, cudaHostRegisterMapped));
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, host + 1)).type, cudaMemoryTypeHost);
  FAILS(cudaHostRegister(host, BYTES, 0), cudaErrorHostMemoryAlreadyRegistered);
  FAILS(cudaHostRegister(host + 100, 400, 0), cudaErrorHostMemoryAlreadyRegistered);
  cudaStream_t stream = new_stream();
  OK(cudaMemcpyAsync(device, host, BYTES, cudaMemcpyHostToDevice, stream));
  add(device, N, 1, stream);
  OK(cudaMemcpyAsync(host, device, BYTES, cudaMemcpyDeviceToHost, stream));
  OK(cudaStreamSynchronize(stream));
  EACH(N, host[i], 2 * i + 1);
  take_turns(host, mapped(host));
  if (attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)) take_turns(host, host);
  OK(cudaHostUnregister(host));
  FAILS(cudaHostUnregister(host), cudaErrorHostMemoryNotRegistered);
  EQ(GET(cudaPointerAttributes, cudaPointerGetAttributes(&out, host)).type, cudaMemoryTypeUnregistered);
  EACH(N, host[i], i + 33);
  TRUE(host[-1] == -7 && host[N] == -7);
  FAILS(cudaHostRegister(host, 0, 0), cudaErrorInvalidValue);
  FAILS(cudaHostRegister(nullptr, 4096, 0), cudaErrorInvalidValue);
}

CASE(freed_pinned_memory_gets_no_late_download) {
  int *device = on_device(N), *host = pinned(N);
  cudaStream_t stream = new_stream(cudaStreamNonBlocking);
  fill(device, N, 1, stream);
  Gate gate(stream);
  OK(cudaMemcpyAsync(host, device, BYTES, cudaMemcpyDeviceToHost, stream));
  Thread opener([&] { sleep_ms(100), gate.open(); });
  OK(cudaFreeHost(host));
  // This is likely to get the same address.
  host = pinned(N);
  OK(cudaDeviceSynchronize());
  EACH(N, host[i], 0);
}
