#!/usr/bin/env python3
"""Compares NCCL between two servers on one card with its own socket transport there, and judges each figure.

Run it as root on a machine with one NVIDIA GPU and PyTorch.
"""

import argparse
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from moves import Pool, judge
from speed import HERE, free_port, output

JOB = HERE / "nccl_job.py"


def torchrun() -> list[object]:
    return [sys.executable, "-m", "torch.distributed.run", "--master-port", free_port(), "--nproc-per-node", 2, JOB]


def measure(name: str, *command: object) -> Any:
    figures = json.loads(output("env", "NCCL_SOCKET_IFNAME=lo", *command).rpartition("\n")[2])
    print(f"{name}: {' '.join(f'{rate:.2f}' for rate in figures['rates'])} GB/s", flush=True)
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=lambda path: Path(path).resolve(), help="the program to measure")
    outboard = parser.parse_args().outboard
    local = measure("local", "NCCL_NET=Socket", *torchrun())
    verdicts = []
    with ExitStack() as stack:
        servers = ["--server", ",".join(Pool(stack, outboard, None).addresses)]
        ways: dict[str, list[object]] = {
            "run": ["run", *servers, "--gpus", 2, "--", *torchrun()],
            "each": ["each", *servers, "--no-tag", "--", sys.executable, JOB],
        }
        for name, command in ways.items():
            ours = measure(name, HERE / "without-gpu", outboard, *command)
            differing = sum(one != other for one, other in zip(ours["losses"], local["losses"], strict=True))
            verdicts += [
                judge(f"{name}: losses that differ", differing, 0),
                judge(f"{name}: the local rate over this one", median(local["rates"]) / median(ours["rates"]), 2),
                judge(f"{name}: per cent of the bytes through the client", 100 * ours["part_through_client"], 1),
            ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
