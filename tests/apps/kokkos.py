#!/usr/bin/env python3
"""Runs examples/kokkos under MPI through Outboard, and checks its sum and that it used the CUDA back end.

It needs `mpirun`, and the example built against a Kokkos with that back end.
"""

import argparse
import shlex
import subprocess
import sys

RUN_SECONDS = 120
SQUARES_FOR_EACH_RANK = 2000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the example's program, squares")
    parser.add_argument("--through", required=True, metavar="COMMAND", help="goes before each rank")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--seconds", default="0", help="for how long each rank repeats its part")
    options = parser.parse_args()
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(options.ranks)]
    command = [*mpirun, *shlex.split(options.through), options.program, options.seconds]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=RUN_SECONDS).stdout
    print(printed, end="")
    count = options.ranks * SQUARES_FOR_EACH_RANK
    total = sum(number * number for number in range(count + 1))
    expected = f"{options.ranks} ranks on the back end Cuda: the first {count} squares add up to {total},"
    if expected not in printed:
        sys.exit(f"expected: {expected}")


if __name__ == "__main__":
    main()
