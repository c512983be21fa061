// Heat spreads over a torus. Each rank steps a band of rows on its GPU, and trades the band's edges with its two
// neighbours through MPI. OpenMP's threads then compute the band again with no GPU and no message, and every cell must
// be the same: heat is counted in whole units, so there is no rounding to allow for.
//
//     outboard build heat.cu -- -ccbin mpicxx -Xcompiler -fopenmp
//     mpirun outboard run -- ./heat [COLUMNS ROWS_OF_A_RANK STEPS]

#include <omp.h>

#include <cstdlib>
#include <utility>
#include <vector>

#include "must.h"

constexpr int BLOCK = 128;

// A cell after one step. `cell` counts from the first of `rows`, which has a row before it and one after its last.
__host__ __device__ int stepped(const int *rows, int cell, int columns) {
  int column = cell % columns, here = rows[cell];
  int left = rows[column ? cell - 1 : cell + columns - 1],
      right = rows[column + 1 < columns ? cell + 1 : cell - column];
  int above = rows[cell - columns], below = rows[cell + columns];
  return here + (left - here) / 8 + (right - here) / 8 + (above - here) / 8 + (below - here) / 8;
}

__global__ void step(const int *from, int *to, int cells, int columns) {
  int cell = blockIdx.x * BLOCK + threadIdx.x;
  if (cell < cells) to[cell] = stepped(from, cell, columns);
}

struct Band {
  int columns, rows, rank, size;

  int cells() const { return rows * columns; }

  // The band at the start, with `margin` rows of its neighbours on either side.
  std::vector<int> initial(int margin) const {
    std::vector<int> heat(cells() + 2 * margin * columns);
    long all = (long)cells() * size, first = (long)cells() * rank - margin * columns;
#pragma omp parallel for
    for (long cell = 0; cell < (long)heat.size(); cell++) {
      unsigned mixed = ((first + cell) % all + all) % all * 2654435761u;
      heat[cell] = (mixed ^ mixed >> 15) * 2246822519u >> 8;
    }
    return heat;
  }
};

std::vector<int> on_gpu(const Band &band, int steps) {
  int columns = band.columns, cells = band.cells();
  int up = (band.rank + band.size - 1) % band.size, down = (band.rank + 1) % band.size;
  size_t row_bytes = columns * sizeof(int), band_bytes = cells * sizeof(int);
  int *memory;
  must(cudaMalloc(&memory, 2 * (band_bytes + 2 * row_bytes)));
  int *from = memory + columns, *to = from + cells + 2 * columns;
  std::vector<int> heat = band.initial(0), edge(columns);
  must(cudaMemcpy(from, heat.data(), band_bytes, cudaMemcpyHostToDevice));

  auto pass = [&](const int *mine, int receiver, int *theirs, int sender) {
    must(cudaMemcpy(edge.data(), mine, row_bytes, cudaMemcpyDeviceToHost));
    MPI_Sendrecv_replace(edge.data(), columns, MPI_INT, receiver, 0, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    must(cudaMemcpy(theirs, edge.data(), row_bytes, cudaMemcpyHostToDevice));
  };
  for (int i = 0; i < steps; i++, std::swap(from, to)) {
    pass(from, up, from + cells, down);
    pass(from + cells - columns, down, from - columns, up);
    step<<<(cells + BLOCK - 1) / BLOCK, BLOCK>>>(from, to, cells, columns);
    must(cudaGetLastError());
  }
  must(cudaMemcpy(heat.data(), from, band_bytes, cudaMemcpyDeviceToHost));
  must(cudaFree(memory));
  return heat;
}

// Heat moves one row a step, so a margin of `steps` rows holds all that can reach the band.
std::vector<int> on_cpu(const Band &band, int steps) {
  std::vector<int> from = band.initial(steps), to = from;
  int end = from.size();
  for (int margin = band.columns; margin <= steps * band.columns; margin += band.columns, from.swap(to)) {
#pragma omp parallel for
    for (int cell = margin; cell < end - margin; cell++) to[cell] = stepped(from.data(), cell, band.columns);
  }
  return {from.begin() + steps * band.columns, from.end() - steps * band.columns};
}

int main(int argc, char **argv) {
  int threading, rank, size;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  auto number = [&](int place, int usual) { return argc == 4 ? atoi(argv[place]) : argc == 1 ? usual : 0; };
  Band band{number(1, 64), number(2, 16), rank, size};
  int steps = number(3, 10);
  if (band.columns < 1 || band.rows < 1 || steps < 1 || (band.rows + 2.0 * steps) * band.columns > 1e9) {
    if (rank == 0) fprintf(stderr, "usage: heat [COLUMNS ROWS_OF_A_RANK STEPS], each from 1, and 1e9 cells at most\n");
    MPI_Finalize();
    return 2;
  }

  std::vector<int> got = on_gpu(band, steps), expected = on_cpu(band, steps);
  long wrong = 0;
  unsigned long digest = 0;
#pragma omp parallel for reduction(+ : wrong, digest)
  for (int cell = 0; cell < band.cells(); cell++) {
    wrong += got[cell] != expected[cell];
    digest += ((unsigned long)rank * band.cells() + cell + 1) * got[cell];
  }
  MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
  MPI_Allreduce(MPI_IN_PLACE, &digest, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) {
    printf("%d ranks of %d threads, %ld x %d cells, %d steps, digest %lx\n", size, omp_get_max_threads(),
           (long)band.rows * size, band.columns, steps, digest);
    wrong ? printf("WRONG: %ld cells differ from the CPU's\n", wrong) : printf("Every cell matches the CPU's\n");
  }
  MPI_Finalize();
  return wrong != 0;
}
