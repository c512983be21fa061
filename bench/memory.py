#!/usr/bin/env python3
"""Measures managed and pinned memory against the local GPU, and says whether each figure meets its target.

Run it as root on a machine with one NVIDIA GPU, nvcc and a C compiler, and with three times the largest size in RAM.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from speed import HERE, Rig, output

PATHS = ["same host", "loopback"]
# How the client may use userfaultfd. The values are those of tests/cuda/support/userfaultfd.h.
PAGING = ""
LIMITS = [PAGING, "unprivileged", "forbidden"]

# Milliseconds, by the names that memory.cu prints.
Figures = dict[str, float]


def measure(rig: Rig, paths: list[str], size_mib: int, limit: str) -> dict[str, Figures]:
    """The paths take turns, and each figure is the median of the rounds."""
    # Without paging, each sweep moves all of the memory.
    sweeps = 1 if limit else 11
    samples: dict[str, dict[str, list[float]]] = {path: {} for path in paths}
    for path in paths * rig.rounds:
        command = [*rig.prefixes[path], "env", f"USERFAULTFD={limit}", rig.folder / "memory", size_mib, sweeps]
        for name, value, _ in map(str.split, output(*command).splitlines()):
            samples[path].setdefault(name, []).append(float(value))
    return {path: {name: median(values) for name, values in found.items()} for path, found in samples.items()}


def targets(path: str, ours: Figures, local: Figures, size_gib: float, limit: str) -> Iterator[tuple[str, float]]:
    """The name of each figure that has a target, and the most that it may be."""
    if limit:
        yield "wait-beside-managed", ours["wait-alone"] + 0.5 * size_gib
    else:
        yield "later-sweep", 1.1 * local["later-sweep"]
        yield "sweep-and-peek", 1.3 * local["sweep-and-peek"]
        yield "first-sweep", max(local["first-sweep"], 1.3 * ours["upload"])
        yield "wait-beside-managed", 1.5 * ours["wait-alone"]
    if path != "same host":
        yield "pinned-word", 1.0 * size_gib


def show(figures: dict[str, Figures], local: Figures, size_mib: int, limit: str) -> bool:
    print(f"\n{size_mib} MiB, userfaultfd {limit or 'allowed'}, in ms")
    columns = {"local": local} | figures
    print(f"{'':22}", *(f"{path:>11}" for path in columns))
    for name in local:
        print(f"{name:22}", *(f"{column[name]:11.4f}" for column in columns.values()))
    has_passed = True
    for path, ours in figures.items():
        for name, most in targets(path, ours, local, size_mib / 1024, limit):
            has_passed &= ours[name] <= most
            verdict = "PASS" if ours[name] <= most else "FAIL"
            print(f"{verdict} {path}: {name} took {ours[name]:.4f} (target: {most:.4f})", flush=True)
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=lambda path: Path(path).resolve(), help="the program to measure")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 10240], help="in MiB")
    parser.add_argument("--limits", nargs="+", choices=LIMITS, default=LIMITS, help="on userfaultfd; '' for none")
    parser.add_argument("--rounds", type=int, default=3, help="how often each path is measured")
    parser.set_defaults(programs=HERE, paths=PATHS, turns=0, before=None, serve="")
    options = parser.parse_args()
    has_passed = True
    with ExitStack() as stack:
        rig = Rig(stack, options)
        output("nvcc", "-O2", "-arch=native", HERE / "memory.cu", "-o", rig.folder / "memory")
        for size_mib in options.sizes:
            local = measure(rig, ["local"], size_mib, PAGING)["local"]
            for limit in options.limits:
                has_passed &= show(measure(rig, PATHS, size_mib, limit), local, size_mib, limit)
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
