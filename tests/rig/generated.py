"""The programs that tests/cuda/generated.cu makes from seeds, as cases of a few seeds each."""

from functools import partial
from itertools import cycle
from pathlib import Path

from .cases import USERFAULTFD_LIMITS, Case, run_program

# Starting a process costs a real GPU more than many programs do.
SEEDS_PER_CASE = 25


def cases(program: Path, programs: int) -> list[Case]:
    found = []
    for first, limit in zip(range(1, programs + 1, SEEDS_PER_CASE), cycle(["", *USERFAULTFD_LIMITS])):
        count = min(SEEDS_PER_CASE, programs + 1 - first)
        run = partial(run_program, [str(program), "seeds", str(first), str(count)], frozenset({f"USERFAULTFD={limit}"}))
        found.append(Case(f"generated.seeds_{first}_to_{first + count - 1}", run))
    return found
