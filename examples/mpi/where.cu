// Prints each rank's host and GPU, in the order of the ranks.
//
//     outboard build where.cu -- -ccbin mpicxx
//     mpirun outboard run -- ./where

#include <array>
#include <vector>

#include "must.h"

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  int rank, size, length;
  char host[MPI_MAX_PROCESSOR_NAME];
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Get_processor_name(host, &length);

  // A rank sees only its own GPU, so there is no device to select.
  cudaDeviceProp gpu;
  must(cudaGetDeviceProperties(&gpu, 0));
  char uuid[40], *end = uuid;
  for (int i = 0; i < 16; i++) {
    end += sprintf(end, i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", (unsigned char)gpu.uuid.bytes[i]);
  }

  std::array<char, 1024> line{};
  std::vector<decltype(line)> lines(rank == 0 ? size : 0);
  snprintf(line.data(), line.size(), "rank %d of %d on %s has GPU-%s (%s)", rank, size, host, uuid, gpu.name);
  MPI_Gather(&line, sizeof line, MPI_CHAR, lines.data(), sizeof line, MPI_CHAR, 0, MPI_COMM_WORLD);
  for (const auto &each : lines) puts(each.data());
  MPI_Finalize();
}
