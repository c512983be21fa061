"""The programs that tests/cuda/generated.cu makes from seeds, as cases of a few seeds each."""

from functools import partial
from pathlib import Path

from .cases import Case, run_program

# Starting a process costs a real GPU more than many programs do.
SEEDS_PER_CASE = 50


def cases(program: Path, programs: int) -> list[Case]:
    found = []
    for first in range(1, programs + 1, SEEDS_PER_CASE):
        count = min(SEEDS_PER_CASE, programs + 1 - first)
        run = partial(run_program, [str(program), "seeds", str(first), str(count)], frozenset())
        found.append(Case(f"generated.seeds_{first}_to_{first + count - 1}", run))
    return found
