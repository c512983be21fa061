#!/usr/bin/env python3
"""Measures what `outboard map` costs for each task, in sweeps of 1,000 and of 10,000 tasks that only echo their input.

It fails if a task of the long sweep costs more than one of the short sweep, beyond a margin for noise. The tasks make
no CUDA call, so the two simulated GPUs are only places to run, and the figures are this machine's.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHORT, LONG = 1_000, 10_000
MARGIN = 1.15


def sweep(outboard: Path, env: dict[str, str], count: int) -> tuple[float, float]:
    """The milliseconds for each task, by the clock and on the CPU, with the tasks' own."""
    inputs = "".join(f"{number}\n" for number in range(count))
    cpu_before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    command = [str(outboard), "map", "--keep-order", "--", "echo"]
    done = subprocess.run(command, env=env, input=inputs, text=True, capture_output=True, timeout=900)
    seconds, cpu = time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
    if done.returncode != 0 or done.stdout != inputs:
        sys.exit(f"the sweep of {count} went wrong:\n{done.stderr[-2000:]}")
    return seconds * 1e3 / count, cpu * 1e3 / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=Path, help="the outboard program")
    parser.add_argument("--rounds", type=int, default=3, help="how often to run the long sweep")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()
    outboard = args.outboard.resolve()

    runs: dict[int, list[tuple[float, float]]] = {SHORT: [], LONG: []}
    with tempfile.TemporaryDirectory(prefix="outboard-") as folder:
        env = {**os.environ, "OUTBOARD_STATE_DIR": folder, "OUTBOARD_SERVER": f"unix:{folder}/outboard.sock"}
        env |= {"OUTBOARD_CACHE_DIR": f"{folder}/cache", "OUTBOARD_JOBS_DIR": f"{folder}/jobs"}
        serve = [str(outboard), "serve", "--simulate", "2", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(serve, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                if not any(line.startswith("Listening on ") for line in server.stdout or []):
                    sys.exit("the server did not start")
                sweep(outboard, env, 10)
                # Short ones lie on both sides of each long one, so that a change of load touches both alike.
                for count in [SHORT, LONG] * args.rounds + [SHORT]:
                    runs[count].append(sweep(outboard, env, count))
            finally:
                server.terminate()

    costs = {count: [statistics.median(column) for column in zip(*runs[count], strict=True)] for count in runs}
    ratios = [long / short for short, long in zip(costs[SHORT], costs[LONG], strict=True)]
    if args.json:
        results = {"ms_per_task": costs, "ratio": ratios, "columns": ["clock", "cpu"]}
        print(json.dumps(results))
    else:
        print("tasks   ms per task   CPU ms per task")
        for name, (clock, cpu) in [*costs.items(), ("ratio", ratios)]:
            print(f"{name:<8}{clock:<14.2f}{cpu:.2f}")
    # Other programs' load stretches the clock, but hardly the CPU's time.
    if ratios[1] > MARGIN:
        sys.exit(f"a task of the long sweep costs {ratios[1]:.2f} times one of the short sweep")


if __name__ == "__main__":
    main()
