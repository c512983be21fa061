#!/usr/bin/env python3
"""Measures an interactive server's latency beside a training job, and says whether each figure meets its target.

Run it as root on a machine with one NVIDIA GPU, PyTorch and torchvision. The same programs also run on NVIDIA's driver
alone, and through Outboard with no class.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from moves import judge
from speed import HERE, output, running

Program = subprocess.Popen[str]


def together(*programs: Program) -> list[dict[str, float]]:
    """Has the programs work at the same time, and gives what each has measured."""
    for program in programs:
        print(file=program.stdin, flush=True)
    return [json.loads(program.stdout.readline()) for program in programs if program.stdout]


def measure(server: Program, trainer: Program, rate_alone: float) -> tuple[float, float]:
    """Gives the server's p99 beside the training over its p99 alone, and the same ratio for the training's rate."""
    (served,) = together(server)
    beside, slowed = together(server, trainer)
    print(f"p99 {served['p99_ms']:.2f} ms alone, and {beside['p99_ms']:.2f} ms beside training", flush=True)
    return beside["p99_ms"] / served["p99_ms"], slowed["rate"] / rate_alone


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=lambda path: Path(path).resolve(), help="the program to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    options = parser.parse_args()
    with ExitStack() as stack:
        state = ["--state-dir", stack.enter_context(tempfile.TemporaryDirectory())]
        output(options.outboard, "serve", *state, "--detach")
        stack.callback(output, options.outboard, "stop", *state)
        run = [HERE / "without-gpu", options.outboard, "run", *state]
        prefixes: dict[str, tuple[list[object], list[object]]] = {
            "local": ([], []),
            "no class": ([*run, "--"], [*run, "--"]),
            "interactive": ([*run, "--class", "interactive", "--"], [*run, "--"]),
        }
        job = [sys.executable, HERE / "neighbours_job.py"]
        pairs = {
            name: [
                stack.enter_context(running(*prefix, *job, role, options.seconds))
                for role, prefix in zip(("serve", "train"), both, strict=True)
            ]
            for name, both in prefixes.items()
        }
        for program in (program for pair in pairs.values() for program in pair):
            if not program.stdout or program.stdout.readline() != "ready\n":
                sys.exit("a program did not start")
        # A job that has lately had an interactive neighbour is paced, so its rate alone is taken from the local driver.
        (trained,) = together(pairs["local"][1])
        medians = {}
        for name, (server, trainer) in pairs.items():
            latencies, rates = zip(
                *(measure(server, trainer, trained["rate"]) for _ in range(options.rounds)), strict=True
            )
            medians[name] = median(latencies), median(rates)
            print(f"{name}: p99 {[round(it, 2) for it in latencies]}, training {[round(it, 2) for it in rates]}")
    latency, rate = medians["interactive"]
    is_prompt = judge("the interactive server's p99 beside training, over its p99 alone", latency, 1.35)
    return 0 if judge("the part of its rate that the training loses", 1 - rate, 0.3) and is_prompt else 1


if __name__ == "__main__":
    sys.exit(main())
