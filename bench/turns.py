"""Runs workloads in turns that speed.py hands out, so that several processes can be measured in interleaved rounds.

Usage: turns.py FOLDER ROUNDS NAME...    where FOLDER holds workloads.py. Before each workload and each measurement it
prints "ready", and waits for a line on standard input.
"""

import importlib
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

# The machine's speed drifts within seconds, so many short turns compare better than a few long ones.
TURN_SECONDS = 0.7
CPU_LOOPS = 100_000


def await_turn() -> None:
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit(0)


def cpu_speed() -> float:
    """How fast this process runs plain Python just now. A virtual core's speed can change by half between turns."""
    start = time.perf_counter()
    sum(len(str(number)) for number in range(CPU_LOOPS))
    return CPU_LOOPS / (time.perf_counter() - start) / 1e6


def main(folder: str, rounds: int, names: list[str]) -> None:
    sys.path.insert(0, folder)
    workloads: Any = importlib.import_module("workloads")
    measure = workloads.measure

    def in_turns(name: str, unit: str, per_step: int, step: Callable[[], object]) -> None:
        for _ in range(rounds):
            await_turn()
            measure(name, unit, per_step, step)
            print(f"{name}-cpu {cpu_speed():.1f} loops/us -", flush=True)
            # The other processes need the card's memory for their turns.
            torch.cuda.empty_cache()
            torch.cuda.synchronize()

    workloads.measure, workloads.SECONDS = in_turns, TURN_SECONDS
    for name in names:
        torch.manual_seed(0)
        await_turn()
        getattr(workloads, name.replace("-", "_"))()
    await_turn()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
