#!/usr/bin/env python3
"""Runs the examples as their instructions say, over two servers on loopback, and checks their results.

Both servers offer this machine's first GPU. It needs nvcc, Open MPI, and PyTorch in the Python that runs it, but no
cargo and no network. Kokkos's example is left to `cargo xtask cluster`.

It works in a temporary folder, and leaves your pool and your jobs alone.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The held-out losses of sweep/train.cu by rate and momentum, from the same arithmetic in double precision on a CPU.
LOSSES = {
    ("0.01", "0"): 0.6669,
    ("0.01", "0.5"): 0.6451,
    ("0.1", "0"): 0.5345,
    ("0.1", "0.5"): 0.4799,
    ("1", "0"): 0.42,
    ("1", "0.5"): 0.4174,
}


class Failed(Exception):
    pass


@dataclass
class Bench:
    outboard: Path
    folder: Path
    env: dict[str, str]
    prefix: list[str]
    simulate: bool
    timeout: float

    def run(self, example: str, *arguments: str, ranks: int = 0) -> str:
        """The standard output of `outboard ARGUMENTS`, run in an example's folder, and with `ranks` under mpirun."""
        limit = ["timeout", "--kill-after=2", str(self.timeout)]
        mpirun = f"mpirun --allow-run-as-root --oversubscribe --bind-to none -np {ranks}".split() if ranks else []
        command = [*limit, *self.prefix, *mpirun, str(self.outboard), *arguments]
        done = subprocess.run(command, cwd=self.folder / example, env=self.env, text=True, capture_output=True)
        if done.returncode != 0:
            raise Failed(f"`outboard {' '.join(arguments)}` gave {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def job(self, example: str, *arguments: str) -> dict[str, Any]:
        """The results of `each` or `map`, which must have used both servers."""
        job: dict[str, Any] = json.loads(self.run(example, arguments[0], "--json", *arguments[1:]))
        require(len({task["gpu"]["server"] for task in job["tasks"]}) == 2, "both servers took tasks", job)
        return job

    @contextmanager
    def server(self, name: str) -> Iterator[subprocess.Popen[str]]:
        gpus = ["--simulate", "1"] if self.simulate else []
        command = [str(self.outboard), "serve", "--listen", "127.0.0.1:0", "--gpu-memory", "8G", *gpus]
        command += ["--state-dir", str(self.folder / name)]
        env = {"CUDA_VISIBLE_DEVICES": "0", **self.env}
        with (
            open(self.folder / f"{name}.log", "w") as log,
            subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=log) as server,
        ):
            try:
                yield server
            finally:
                server.terminate()


def require(holds: bool, what: str, seen: object) -> None:
    if not holds:
        raise Failed(f"it is not true that {what}:\n{seen}")


def kmeans(bench: Bench) -> str:
    bench.run("kmeans", "build", "kmeans.cu", "--shared")
    out = bench.run("kmeans", "run", "--gpus", "all", "--", sys.executable, "kmeans.py")
    require("GPUs: 2\n" in out and "matches the CPU's" in out, "two GPUs gave the CPU's result", out)
    return out


def sweep(bench: Bench) -> str:
    bench.run("sweep", "build", "train.cu")
    job = bench.job("sweep", "map", "--", "./train", "{1}", "{2}", ":::", "0.01", "0.1", "1", ":::", "0", "0.5")
    losses = {tuple(task["input"]): json.loads(task["stdout"])["loss"] for task in job["tasks"]}
    right = losses.keys() == LOSSES.keys() and all(abs(losses[key] - LOSSES[key]) < 5e-4 for key in LOSSES)
    require(right, f"the losses are {LOSSES}", losses)
    shown = bench.run("sweep", "jobs", "show", str(job["id"]), "--json")
    best = [sys.executable, str(bench.folder / "sweep/best.py")]
    out = subprocess.run(best, input=shown, text=True, stdout=subprocess.PIPE).stdout
    ranked = [tuple(line.split()[:2]) for line in out.splitlines()[1:]]
    require(ranked == sorted(LOSSES, key=LOSSES.__getitem__), "the best comes first", out)
    return out


def data_parallel(bench: Bench) -> str:
    device = ["--device", "cpu"] if bench.simulate else []
    job = bench.job("data_parallel", "each", "--fail-fast", "--", sys.executable, "train.py", *device)
    outs = [task["stdout"] for task in job["tasks"]]
    right = all(f"rank {rank} of 2" in out and "weights match" in out for rank, out in enumerate(outs))
    require(right, "both ranks ended with the right weights", outs)
    return "".join(outs)


def mpi(bench: Bench) -> str:
    bench.run("mpi", "build", "where.cu", "--", "-ccbin", "mpicxx")
    bench.run("mpi", "build", "heat.cu", "--", "-ccbin", "mpicxx", "-Xcompiler", "-fopenmp")
    one_card = ["--state-dir", str(bench.folder / "a")]
    out = bench.run("mpi", "run", *one_card, "--", "./where", ranks=4)
    shared = len(out.splitlines()) == 4 and len({line.split(" has ")[-1] for line in out.splitlines()}) == 1
    require(shared, "four ranks had one GPU", out)
    # The digest does not depend on how the rows are divided, so one rank must give it too.
    columns, rows, steps = (64, 64, 10) if bench.simulate else (2048, 2048, 100)
    digests = set()
    for ranks, target in (4, one_card), (4, []), (1, one_card):
        heat = bench.run("mpi", "run", *target, "--", "./heat", *map(str, (columns, rows // ranks, steps)), ranks=ranks)
        require(heat.startswith(f"{ranks} ranks") and "Every cell matches" in heat, "the CPU's result came out", heat)
        digests.add(heat.split("digest ")[1])
        out += heat
    require(len(digests) == 1, "all runs gave one digest", out)
    return out


EXAMPLES: dict[str, Callable[[Bench], str]] = {
    "kmeans": kmeans,
    "sweep": sweep,
    "data_parallel": data_parallel,
    "mpi": mpi,
}


def attempt(bench: Bench, name: str) -> bool:
    start = time.monotonic()
    try:
        passed, text = True, EXAMPLES[name](bench)
    except Failed as failure:
        passed, text = False, str(failure)[-5000:]
    lines = "".join(f"\n    {line}" for line in text.splitlines())
    print(f"{'ok' if passed else 'FAIL'} {name} ({time.monotonic() - start:.1f} s){lines}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=Path, help="the outboard program")
    simulate = "use simulated GPUs; they cannot run PyTorch's kernels, so its ranks then train on the CPU"
    parser.add_argument("--simulate", action="store_true", help=simulate)
    parser.add_argument("--only", action="append", choices=list(EXAMPLES), help="run this example, and not all")
    parser.add_argument("--prefix", default="", help="goes before each client, for example to hide the driver from it")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for each command")
    args = parser.parse_args()
    prefix = args.prefix.split()
    if prefix and os.sep in prefix[0]:
        prefix[0] = os.path.abspath(prefix[0])

    with tempfile.TemporaryDirectory(prefix="outboard-") as temporary, ExitStack() as stack:
        folder = Path(temporary)
        for name in EXAMPLES:
            shutil.copytree(Path(__file__).parent / name, folder / name)
        env = {name: value for name, value in os.environ.items() if name != "OUTBOARD_SERVER"}
        env |= {f"OUTBOARD_{kind}_DIR": str(folder / kind.lower()) for kind in ("CONFIG", "CACHE", "JOBS")}
        env.setdefault("OMP_NUM_THREADS", "2")
        bench = Bench(args.outboard.resolve(), folder, env, prefix, args.simulate, args.timeout)
        servers = {name: stack.enter_context(bench.server(name)) for name in ("a", "b")}
        passed = False
        try:
            for name, server in servers.items():
                listens = any(line.startswith("Listening on ") for line in server.stdout or [])
                require(listens, f"server {name} started", "")
                address = bench.run(".", "token", "create", "examples", "--state-dir", str(folder / name))
                bench.run(".", "join", address.strip())
            with ThreadPoolExecutor() as threads:
                passed = all(list(threads.map(lambda name: attempt(bench, name), args.only or EXAMPLES)))
        except Failed as failure:
            print(f"FAIL {failure}")
        if not passed:
            for name in servers:
                print(f"The end of server {name}'s log:\n{(folder / f'{name}.log').read_text()[-1500:]}")
            sys.exit(1)


if __name__ == "__main__":
    main()
