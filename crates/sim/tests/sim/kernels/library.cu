// CUB's building blocks, which Thrust's algorithms are made of.
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>

extern "C" __global__ void sort_and_scan(int *keys, int *sums) {
  using Sort = cub::BlockRadixSort<int, 128, 4>;
  using Scan = cub::BlockScan<int, 128>;
  __shared__ union {
    Sort::TempStorage sort;
    Scan::TempStorage scan;
  } storage;
  int own[4], *first = keys + 4 * threadIdx.x;
  for (int i = 0; i < 4; i++) own[i] = first[i];
  Sort(storage.sort).Sort(own);
  for (int i = 0; i < 4; i++) first[i] = own[i];
  __syncthreads();
  Scan(storage.scan).InclusiveSum(own, own);
  for (int i = 0; i < 4; i++) sums[4 * threadIdx.x + i] = own[i];
}
