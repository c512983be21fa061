#!/usr/bin/env python3
"""Runs real frameworks on NVIDIA's driver and through Outboard, side by side, and compares the numbers they report.

    uses.py --through "outboard run --server ADDRESS --" [NAME...]

Each use runs in its own process, with empty compiler caches. Numbers must be equal. With `--through env` both runs
are native, which shows whether a new use repeats its numbers at all.
"""

import argparse
import contextlib
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import uses_jax  # noqa: F401 (importing a module registers its uses)
import uses_kernels  # noqa: F401
import uses_torch  # noqa: F401
from registry import MARK, USES, run_case

SETTINGS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Autotuning chooses by timing, and each choice rounds differently.
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
CACHES = ["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR"]


@dataclass
class Run:
    numbers: dict[str, list[float]]
    output: list[str]
    failure: str | None
    seconds: float

    def remarks(self):
        return list(dict.fromkeys(line for line in self.output if line.startswith("outboard:")))


def run(prefix, name, limit):
    start = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = os.environ | SETTINGS | {cache: f"{folder}/{cache}" for cache in CACHES}
        log = Path(folder, "log")
        with log.open("w") as sink:
            # The stacks of a use that hangs are printed just before it is ended.
            command = [*prefix, sys.executable, __file__, "--case", name, "--timeout", str(max(limit - 1, 1))]
            child = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, start_new_session=True
            )
        try:
            failure = f"exit status {child.returncode}" if child.wait(limit) else None
        except subprocess.TimeoutExpired:
            failure = f"no end after {limit:.0f} s"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        lines = log.read_text(errors="replace").splitlines()
    numbers = dict(json.loads(line.partition(MARK)[2]) for line in lines if MARK in line)
    output = [line for line in lines if line.strip() and MARK not in line]
    return Run(numbers, output, failure or (None if numbers else "no numbers"), time.monotonic() - start)


def distance(expected, actual):
    """The largest difference, as a share of the largest expected value. Infinite unless both are finite and alike."""
    if actual is None or len(actual) != len(expected) or not all(map(math.isfinite, expected + actual)):
        return math.inf
    return max(abs(a - b) for a, b in zip(expected, actual, strict=True)) / (max(map(abs, expected)) or 1)


def telling_lines(output):
    """The innermost frames: they open a dump of stacks, and close a traceback."""
    dumps = [index for index, line in enumerate(output) if line.endswith("(most recent call first):")]
    if dumps:
        return output[dumps[-1] + 1 :][:5]
    return [line for line in output if "/uses_" in line][-1:] + [line for line in output if line.strip(" ^~")][-7:]


def judge(name, native, remote):
    """Returns whether the use passed, and the lines that say so."""
    notes = []
    for side, result in (("native", native), ("outboard", remote)):
        if result.failure:
            notes.append(f"{side} run: {result.failure}, after reporting {list(result.numbers)}")
            if side == "native" or not native.failure or native.output[-1:] != remote.output[-1:]:
                notes += telling_lines(result.output)
    for label, expected in native.numbers.items():
        actual = remote.numbers.get(label)
        if actual is None and remote.failure:
            continue
        if off := distance(expected, actual):
            notes.append(f"{label} is off by {off:.1e}: native {expected[:3]}, outboard {actual and actual[:3]}")
    verdict = "FAIL" if notes else "ok  "
    counted = "" if notes else f", {sum(map(len, native.numbers.values()))} numbers equal"
    head = f"{verdict} {name}: native {native.seconds:.0f} s, outboard {remote.seconds:.0f} s{counted}"
    return not notes, [head, *(f"    {note[:200]}" for note in notes + remote.remarks()[:5])]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"all by default: {', '.join(USES)}")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--through", metavar="COMMAND", help="goes before each use in the second run")
    mode.add_argument("--case", choices=USES, metavar="NAME", help="runs one use in this process")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count(), help="processes at once")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="the limit for each process")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keeps each run's output")
    options = parser.parse_args()
    if unknown := set(options.names) - set(USES):
        parser.error(f"no use is named {', '.join(sorted(unknown))}; --help lists them")
    if options.case:
        import faulthandler

        faulthandler.enable()
        faulthandler.dump_traceback_later(options.timeout)
        run_case(USES[options.case])
        return 0

    passed, names = 0, options.names or list(USES)
    with ThreadPoolExecutor(options.jobs) as pool:
        sides = ([], shlex.split(options.through))
        runs = {name: [pool.submit(run, prefix, name, options.timeout) for prefix in sides] for name in names}
        for name, pair in runs.items():
            native, remote = (future.result() for future in pair)
            good, lines = judge(name, native, remote)
            passed += good
            print("\n".join(lines), flush=True)
            if options.logs:
                options.logs.mkdir(parents=True, exist_ok=True)
                for side, result in (("native", native), ("outboard", remote)):
                    (options.logs / f"{name}.{side}.txt").write_text("\n".join(result.output))
    print(f"{passed} passed, {len(runs) - passed} failed")
    return int(passed < len(runs))


if __name__ == "__main__":
    sys.exit(main())
