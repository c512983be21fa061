#!/usr/bin/env python3
"""Compares a profile of GPT-2's training through Outboard with a local one, and says whether each meets its target.

Run it as root on a machine with one NVIDIA GPU, PyTorch and transformers.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from moves import judge
from speed import HERE, output


def profile(*prefix: object) -> tuple[dict[str, int], float]:
    """Gives how often each kernel has run, and the time of all."""
    kernels = json.loads(output(*prefix, sys.executable, HERE / "profiles_job.py"))
    return {name: count for name, (count, _) in kernels.items()}, sum(time for _, time in kernels.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=lambda path: Path(path).resolve(), help="the program to measure")
    outboard = parser.parse_args().outboard
    local_counts, local_time = profile()
    verdicts = []
    with ExitStack() as stack:
        state = ["--state-dir", stack.enter_context(tempfile.TemporaryDirectory())]
        output(outboard, "serve", *state, "--listen", "127.0.0.1:0", "--detach")
        stack.callback(output, outboard, "stop", *state)
        address = output(outboard, "token", "create", "bench", *state)
        for path, server in [("same host", state), ("loopback", ["--server", address])]:
            counts, time = profile(HERE / "without-gpu", outboard, "run", *server, "--")
            differences = sorted(counts.items() ^ local_counts.items())
            for name, count in differences:
                print(f"{path if counts.get(name) == count else 'local'}: {count} of {name}")
            verdicts.append(judge(f"{path}: kernels whose counts differ", len(dict(differences)), 0))
            print(f"{path}: {sum(counts.values())} kernels take {time / local_time:.3f} of their local time")
            verdicts.append(judge(f"{path}: that difference, in percent", abs(time / local_time - 1) * 100, 5))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
