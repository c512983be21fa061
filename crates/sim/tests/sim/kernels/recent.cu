// Tensor cores, asynchronous copies and barriers in memory.
#include <cooperative_groups.h>
#include <cuda_pipeline.h>
#include <mma.h>
#include <cuda/barrier>

using namespace nvcuda;

// Two 16 by 16 matrices, row after row.
__shared__ alignas(32) __half left[256], right[256];

static __device__ void prepare() {
  for (int i = threadIdx.x; i < 256; i += 32) left[i] = i % 7, right[i] = i % 5;
  __syncwarp();
}

extern "C" __global__ void by_fragments(float *out) {
  prepare();
  wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::col_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::col_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> c;
  // The product of the transposes, in the other order, is the transpose of the product.
  wmma::load_matrix_sync(a, right, 16);
  wmma::load_matrix_sync(b, left, 16);
  wmma::fill_fragment(c, 1);
  wmma::mma_sync(c, a, b, c);
  wmma::store_matrix_sync(out, c, 16, wmma::mem_col_major);
}

extern "C" __global__ void by_registers(float *out) {
  prepare();
  unsigned lane = threadIdx.x, start = lane % 16 * 16 + lane / 16 * 8, a[4], b[4];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"((unsigned)__cvta_generic_to_shared(left + start)));
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
               : "r"((unsigned)__cvta_generic_to_shared(right + start)));
  for (int half = 0; half < 2; half++) {
    float c[4] = {1, 1, 1, 1};
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
    for (int i = 0; i < 4; i++) out[(lane / 4 + i / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + i % 2] = c[i];
  }
}

#pragma nv_diag_suppress static_var_with_dynamic_init
extern "C" __global__ void reverse_in_stages(int *words) {
  __shared__ alignas(16) int stage[128];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  auto block = cooperative_groups::this_thread_block();
  if (threadIdx.x == 0) init(&barrier, 128);
  block.sync();
  for (int *part = words; part < words + 512; part += 128) {
    if (part == words) {
      __pipeline_memcpy_async(stage + threadIdx.x, part + threadIdx.x, 4);
      __pipeline_commit();
      __pipeline_wait_prior(0);
    } else {
      cuda::memcpy_async(block, stage, part, cuda::aligned_size_t<16>(512), barrier);
    }
    barrier.arrive_and_wait();
    part[threadIdx.x] = stage[127 - threadIdx.x];
    barrier.arrive_and_wait();
  }
}
