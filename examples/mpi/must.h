#pragma once

#include <cuda_runtime.h>
#include <mpi.h>

#include <cstdio>

// Ends the whole job, since the other ranks would wait for this one for ever.
inline void must(cudaError_t status) {
  if (status == cudaSuccess) return;
  int rank;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  fprintf(stderr, "rank %d: %s\n", rank, cudaGetErrorString(status));
  MPI_Abort(MPI_COMM_WORLD, 1);
}
