// Legal CUDA programs, generated from seeds: streams, events, captures, every kind of memory, threads and refused
// calls. Each checks its data and error codes against a model, which NVIDIA's driver must satisfy too.
#include "generated/program.h"

constexpr int MOVES = 80;

// Runs programs until one fails, and prints that one's calls.
static void run_programs(unsigned first_seed, unsigned count) {
  MUST(cudaFree(nullptr));
  // Loading code may wait for a held stream, so all is loaded first.
  Subjects subjects;
  address_of_variable();
  managed_variable[0] = 0;
  for (unsigned seed = first_seed; seed < first_seed + count; seed++) {
    Program program(seed, subjects);
    program.run(MOVES);
    HOLDS(subjects.device, Subjects::WORDS, 0);
    if (check::failures()) {
      printf("the program of seed %u made these calls:\n%s", seed, program.log.c_str());
      return;
    }
  }
}

// Takes the first seed, and how many.
HELPER(seeds) { run_programs(atoi(check::argument(0)), atoi(check::argument(1))); }
