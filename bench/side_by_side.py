#!/usr/bin/env python3
"""Measures four small servers of one tenant under MPS, through Outboard and on NVIDIA's driver alone.

Run it as root on a machine with one NVIDIA GPU, its MPS, PyTorch and torchvision.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from moves import judge
from neighbours import together
from speed import HERE, output, running

SERVERS = 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=lambda path: Path(path).resolve(), help="the program to measure")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="of each measurement")
    parser.add_argument("--tls", action="store_true", help="use TLS on loopback, and not shared memory")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        state = ["--state-dir", folder]
        output(options.outboard, "serve", *state, "--listen", "127.0.0.1:0", "--detach")
        stack.callback(output, options.outboard, "stop", *state)
        address = output(options.outboard, "token", "create", "bench", "--mps", "on", *state)
        if not options.tls:
            (folder / "guests/outboard.sock.token").write_text(urlsplit(address).username or "")
            address = f"unix:{folder}/guests/outboard.sock"
        own_mps = ["env", f"CUDA_MPS_PIPE_DIRECTORY={stack.enter_context(tempfile.TemporaryDirectory())}"]
        stack.enter_context(running(*own_mps, "sh", "-c", "exec nvidia-cuda-mps-control -f >/dev/null 2>&1"))
        stack.callback(output, *own_mps, "sh", "-c", "echo quit | nvidia-cuda-mps-control")
        time.sleep(0.5)
        run = [HERE / "without-gpu", options.outboard, "run", "--server", address, "--"]
        job = [sys.executable, HERE / "neighbours_job.py", "saturate", options.seconds]
        prefixes: dict[str, Sequence[object]] = {"the driver's MPS": own_mps, "Outboard's MPS": run}
        groups = {
            name: [stack.enter_context(running(*prefix, *job)) for _ in range(SERVERS)]
            for name, prefix in prefixes.items()
        }
        for program in (program for group in groups.values() for program in group):
            if not program.stdout or program.stdout.readline() != "ready\n":
                sys.exit("a program did not start")
        rates: dict[tuple[str, int], list[float]] = {(name, count): [] for name in groups for count in (1, SERVERS)}
        for (name, count), samples in list(rates.items()) * options.rounds:
            samples.append(sum(figures["rate"] for figures in together(*groups[name][:count])))
    for (name, count), samples in rates.items():
        print(f"{count} under {name}: {[round(rate) for rate in samples]} requests/s")
    local, ours = (median(rates[name, SERVERS]) for name in groups)
    return 0 if judge("the part of the rate under the driver's MPS that is lost", 1 - ours / local, 0.1) else 1


if __name__ == "__main__":
    sys.exit(main())
