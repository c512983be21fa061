// Each rank fills a Kokkos view with its part of the squares and adds them up, on Kokkos's default back end. The total
// is checked against the closed form. With an argument, each rank repeats its part for that many seconds.
//
//     cmake -B build && cmake --build build
//     mpirun outboard run -- build/squares

#include <mpi.h>

#include <Kokkos_Core.hpp>
#include <cstdio>
#include <cstdlib>

constexpr int EACH = 2000;

long sum_of_squares(long first) {
  Kokkos::View<long *> squares("squares", EACH);
  Kokkos::parallel_for("fill", EACH, KOKKOS_LAMBDA(int i) { squares(i) = (first + i) * (first + i); });
  long sum = 0;
  Kokkos::parallel_reduce("add", EACH, KOKKOS_LAMBDA(int i, long &part) { part += squares(i); }, sum);
  return sum;
}

int main(int argc, char **argv) {
  int rank, size;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  Kokkos::initialize(argc, argv);
  long first = 1 + (long)rank * EACH;
  // Unsigned, so that both sides wrap alike in a very large job.
  unsigned long sum = sum_of_squares(first), count = (unsigned long)size * EACH;
  for (double end = MPI_Wtime() + (argc > 1 ? atof(argv[1]) : 0); MPI_Wtime() < end;) {
    if ((unsigned long)sum_of_squares(first) != sum) Kokkos::abort("the sum has changed");
  }
  Kokkos::finalize();

  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
  bool right = 6 * sum == count * (count + 1) * (2 * count + 1);
  if (rank == 0) {
    printf("%d ranks on the back end %s: the first %lu squares add up to %lu, which is %s\n", size,
           Kokkos::DefaultExecutionSpace::name(), count, sum, right ? "right" : "WRONG");
  }
  MPI_Finalize();
  return !right;
}
