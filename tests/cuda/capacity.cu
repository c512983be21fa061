// What fits on the card, and what happens when something does not.
#include "support/gpu.h"

constexpr int N = 32;

static void check_that_the_context_works() {
  int *device = on_device(N);
  fill(device, N, 7);
  HOLDS(device, N, 7 + i);
}

CASE(memory_freed_between_small_allocations_serves_a_large_one, "alone") {
  load_kernels();
  std::vector<int *> pieces(fill_card_but(2048 * MiB) / (2 * MiB) * 15 / 16);
  for (int *&piece : pieces) MUST(cudaMalloc(&piece, 2 * MiB));
  fill(pieces[4], N, 9);
  for (size_t index = 0; index < pieces.size(); index++)
    if (index % 4) OK(cudaFree(pieces[index]));
  GET(void *, cudaMalloc(&out, pieces.size() * MiB));
  HOLDS(pieces[4], N, 9 + i);
}

// Each small allocation comes just after a large one has been freed, whose memory it must not keep.
CASE(small_allocations_keep_no_large_ones_memory, "alone") {
  size_t before = free_bytes();
  for (int round = 0; round < 16; round++) {
    OK(cudaFree(GET(void *, cudaMalloc(&out, 64 * MiB))));
    GET(void *, cudaMalloc(&out, 2 * MiB));
  }
  EQ(before - free_bytes(), 32 * MiB);
}

CASE(all_that_is_called_free_can_be_allocated, "alone outboard") {
  fill_card_but(1024 * MiB);
  std::vector<void *> pieces(256);
  for (void *&piece : pieces) MUST(cudaMalloc(&piece, MiB));
  for (size_t index = 0; index < pieces.size(); index += 2) OK(cudaFree(pieces[index]));
  GET(void *, cudaMalloc(&out, free_bytes()));
}

static size_t reserved_for_graphs() {
  return GET(size_t, cudaDeviceGetGraphMemAttribute(0, cudaGraphMemAttrReservedMemCurrent, &out));
}

// Copies `first + i` to `result` by way of the end of an allocation. Without `kept`, the graph frees that.
static cudaGraphExec_t graph_with_scratch(size_t bytes, int first, int *result, int **kept = nullptr) {
  return instantiate(capture([&](cudaStream_t stream) {
    int *scratch = GET(int *, cudaMallocAsync(&out, bytes, stream));
    int *end = scratch + bytes / sizeof(int) - N;
    fill(end, N, first, stream);
    copy_by_kernel(result, end, N, stream);
    if (kept)
      *kept = scratch;
    else
      OK(cudaFreeAsync(scratch, stream));
  }));
}

CASE(graphs_in_one_stream_share_their_scratch, "alone") {
  constexpr int GRAPHS = 12;
  int *results = on_device(GRAPHS * N);
  cudaStream_t stream = new_stream(cudaStreamNonBlocking);
  load_kernels();
  size_t bytes = fill_card_but(1024 * MiB) / 4 / MiB * MiB;
  std::vector<cudaGraphExec_t> graphs;
  for (int index = 0; index < GRAPHS; index++)
    graphs.push_back(graph_with_scratch(bytes, index * N, results + index * N));
  for (cudaGraphExec_t graph : graphs) OK(cudaGraphLaunch(graph, stream));
  OK(cudaStreamSynchronize(stream));
  HOLDS(results, GRAPHS * N, i);
  TRUE(reserved_for_graphs() < 2 * bytes);
}

CASE(graphs_that_run_at_once_have_scratch_of_their_own) {
  int *results = on_device(2 * N);
  cudaStream_t held = new_stream(cudaStreamNonBlocking), other = new_stream(cudaStreamNonBlocking);
  KernelGate gate;
  cudaGraphExec_t first = graph_with_scratch(4 * MiB, 0, results), second = graph_with_scratch(4 * MiB, N, results + N);
  gate.close(held);
  OK(cudaGraphLaunch(first, held));
  OK(cudaGraphLaunch(second, other));
  OK(cudaStreamSynchronize(other));
  gate.open_and_finish();
  HOLDS(results, 2 * N, i);
}

CASE(what_a_graph_leaves_allocated_is_safe_from_other_graphs_and_reused_once_freed, "alone") {
  constexpr int GRAPHS = 6;
  int *result = on_device(N), *kept[GRAPHS];
  load_kernels();
  size_t bytes = fill_card_but(1024 * MiB) / 3 / MiB * MiB;
  cudaGraphExec_t passing = graph_with_scratch(bytes, -100, result);
  for (int index = 0; index < GRAPHS; index++) {
    OK(cudaGraphLaunch(graph_with_scratch(bytes, index, result, &kept[index]), 0));
    OK(cudaGraphLaunch(passing, 0));
    HOLDS(kept[index] + bytes / sizeof(int) - N, N, index + i);
    OK(cudaFreeAsync(kept[index], 0));
  }
}

CASE(parallel_branches_of_a_capture_get_different_addresses) {
  int *scratch[2];
  capture([&](cudaStream_t stream) {
    for (int *&memory : scratch) {
      OK(cudaStreamUpdateCaptureDependencies(stream, nullptr, nullptr, 0, cudaStreamSetCaptureDependencies));
      OK(cudaMallocAsync(&memory, MiB, stream));
      fill(memory, N, 1, stream);
      OK(cudaFreeAsync(memory, stream));
    }
  });
  TRUE(scratch[0] != scratch[1]);
}

CASE(pool_near_its_limit_makes_the_stream_wait_and_not_the_caller, "alone") {
  cudaStream_t first = new_stream(cudaStreamNonBlocking), second = new_stream(cudaStreamNonBlocking);
  KernelGate gate;
  size_t bytes = fill_card_but(1024 * MiB) / MiB * 5 / 8 * MiB;
  int *earlier = GET(int *, cudaMallocAsync(&out, bytes, first));
  gate.close(first);
  fill(earlier, N, 1, first);
  OK(cudaFreeAsync(earlier, first));
  int *later = GET(int *, cudaMallocAsync(&out, bytes, second));
  fill(later, N, 5, second);
  gate.open_and_finish();
  HOLDS(later, N, 5 + i);
}

static std::string module_with_table(size_t bytes) {
  return ".version 8.0\n.target sm_75\n.address_size 64\n.visible .global .b8 table[" + std::to_string(bytes) + "];\n";
}

CASE(variables_of_a_module_take_free_memory, "alone") {
  size_t left = fill_card_but(1024 * MiB);
  CUmodule module;
  CUdeviceptr table;
  CUresult result = D(cuModuleLoadData)(&module, module_with_table(left + 512 * MiB).c_str());
  if (result == CUDA_SUCCESS) result = D(cuModuleGetGlobal)(&table, nullptr, module, "table");
  EQ(result, CUDA_ERROR_OUT_OF_MEMORY);
  MUST(D(cuModuleLoadData)(&module, module_with_table(256 * MiB).c_str()));
  OK(D(cuModuleGetGlobal)(&table, nullptr, module, "table"));
  TRUE(free_bytes() <= left - 256 * MiB);
  OK(D(cuModuleUnload)(module));
  TRUE(free_bytes() >= left - 32 * MiB);
}

static cudaError_t launch_with_frame(size_t bytes) {
  cudaLibrary_t library = load_ptx(R"(
    .visible .entry deep(.param .u64 out, .param .u64 offset) {
      .local .align 4 .b8 frame[)" +
                                   std::to_string(bytes) + R"(];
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
    })");
  int *result = on_device();
  size_t offset = bytes - 4;
  void *params[] = {&result, &offset};
  return cudaLaunchKernel((const void *)GET(cudaKernel_t, cudaLibraryGetKernel(&out, library, "deep")), 1, 1, params);
}

CASE(launch_with_no_room_for_its_stacks_fails_and_spoils_nothing, "alone") {
  fill_card_but(512 * MiB);
  FAILS(launch_with_frame(128 << 10), cudaErrorMemoryAllocation);
  check_that_the_context_works();
}

CASE(launch_that_grows_the_stacks_raises_their_limit) {
  OK(launch_with_frame(4096));
  EQ(GET(size_t, cudaDeviceGetLimit(&out, cudaLimitStackSize)), 4096);
  check_that_the_context_works();
}
