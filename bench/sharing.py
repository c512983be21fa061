#!/usr/bin/env python3
"""Measures how well programs share one GPU, and says whether each figure meets its target.

It needs PyTorch and a GPU that nothing else is using. With --simulate it needs neither; that checks the script, and
its figures say nothing about a GPU.
"""

import argparse
import contextlib
import itertools
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

GIB = 1 << 30
JOB = Path(__file__).with_name("sharing_job.py")
START_S = 60


class Job:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process

    def tell(self, *order: object) -> None:
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def has_answered(self, patience_s: float = 0) -> bool:
        assert self.process.stdout
        return bool(select.select([self.process.stdout], [], [], patience_s)[0])

    def answer(self, patience_s: float = 20) -> Any:
        assert self.process.stdout
        if not self.has_answered(patience_s):
            raise RuntimeError(f"a job gave no answer in {patience_s:g} s")
        if not (line := self.process.stdout.readline()):
            raise RuntimeError("a job has ended")
        return json.loads(line)

    def ask(self, *order: object, patience_s: float = 20) -> Any:
        self.tell(*order)
        return self.answer(patience_s)


class Bench:
    """One story's servers and jobs, which end with it."""

    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self.options, self.stack = options, stack
        self.pool_bytes = 384 << 20 if options.simulate else 12 * GIB
        self.large_bytes = int(0.7 * self.pool_bytes)
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outboard-bench-")))
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("OUTBOARD_")}
        # With no saved pool and no server of the user's in sight, a plain `run` starts a private one.
        self.env |= {f"XDG_{kind}_HOME": str(self.folder / kind.lower()) for kind in ("CACHE", "CONFIG", "STATE")}
        self.state = ["--state-dir", str(self.folder / "server")]
        self.passed = True

    @contextlib.contextmanager
    def process(self, command: list[str], **streams: Any) -> Iterator["subprocess.Popen[str]"]:
        child = subprocess.Popen(command, env=self.env, text=True, start_new_session=True, **streams)
        try:
            yield child
        finally:
            for number in signal.SIGTERM, signal.SIGKILL:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, number)
                    child.wait(5)

    def outboard(self, *words: str) -> str:
        command = [self.options.outboard, *words, *self.state]
        return subprocess.run(command, env=self.env, text=True, capture_output=True, timeout=20, check=True).stdout

    def sessions(self) -> list[Any]:
        return list(json.loads(self.outboard("ps", "--json"))["sessions"])

    def serve(self, *flags: str) -> None:
        command = [self.options.outboard, "serve", "--listen", "127.0.0.1:0", *self.state, *flags]
        command += ["--gpu-memory", str(self.pool_bytes), "--swap", str(3 * self.pool_bytes)]
        log = self.stack.enter_context(open(self.folder / "server.log", "w"))  # noqa: SIM115
        server = self.stack.enter_context(self.process(command + self.simulation(), stdout=subprocess.PIPE, stderr=log))
        if not (server.stdout and select.select([server.stdout], [], [], START_S)[0] and server.stdout.readline()):
            raise RuntimeError("the server did not start")

    def simulation(self) -> list[str]:
        return ["--simulate", "1"] if self.options.simulate else []

    def tenants(self, *weights: int) -> list[list[str]]:
        """For each weight, what runs a program as a new tenant."""
        made = [self.outboard("token", "create", f"t{n}", "--weight", str(it)) for n, it in enumerate(weights)]
        return [[self.options.outboard, "run", "--server", address.strip(), "--"] for address in made]

    def start(self, *prefixes: list[str]) -> list[Job]:
        command = [sys.executable, str(JOB), "plain" if self.options.simulate else "torch"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        jobs = [Job(self.stack.enter_context(self.process(prefix + command, **pipes))) for prefix in prefixes]
        for job in jobs:
            job.answer(START_S)
        return jobs

    def report(self, passed: bool, text: str) -> None:
        self.passed &= passed
        print("PASS" if passed else "FAIL", text, flush=True)

    def watch(self, jobs: list[Job], patience_s: float) -> list[tuple[int, float]]:
        """Waits for the jobs' answers. Gives the bytes and seconds of each switch that was made while all ran."""
        seen, deadline = {}, time.monotonic() + patience_s
        while not any(job.has_answered(0.1) for job in jobs) and time.monotonic() < deadline:
            for session in self.sessions():
                if (swap := session["swap_ins"])["count"]:
                    seen[session["id"], swap["count"]] = swap["last_bytes"], swap["last_seconds"]
        if not all(job.has_answered(max(0, deadline - time.monotonic())) for job in jobs):
            raise RuntimeError(f"the jobs did not finish in {patience_s:g} s")
        print("     switches:", ", ".join(f"{size / GIB:.2f} GiB in {took:.3f} s" for size, took in seen.values()))
        return list(seen.values())

    def show_trouble(self) -> None:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            print(*(self.folder / "server.log").read_text().splitlines()[-20:], self.outboard("ps"), sep="\n")


def results(bench: Bench) -> None:
    """Three jobs that each hold 70% of the pool give the result of one alone, and switches fill the link."""
    bench.serve("--max-turn", "1s")
    jobs = bench.start(*bench.tenants(1, 1, 1), *([] if bench.options.simulate else [[]]))
    link_rate = None if bench.options.simulate else jobs.pop().ask("link_rate", 2)
    batches, alone = jobs[0].ask("job_for", bench.large_bytes, 3)
    for job in jobs:
        job.tell("job", bench.large_bytes, batches)
    switches = bench.watch(jobs, 40)
    together = [job.answer() for job in jobs]
    bench.report(together == [alone] * 3 and bool(switches), f"results: {alone} alone, and {together} together")
    if link_rate and switches:
        rate = statistics.median(size / seconds for size, seconds in switches)
        text = (
            f"switch: {rate / 1e9:.1f} GB/s each way, {rate / link_rate:.0%} of the link's {link_rate / 1e9:.1f} GB/s"
        )
        bench.report(rate >= 0.85 * link_rate, f"{text} (target: 85%)")


def inference(bench: Bench) -> None:
    """Two jobs that only read their memory copy none of it off the card, so a switch has the link to itself."""
    bench.serve("--max-turn", "1s")
    jobs = bench.start(*bench.tenants(1, 1), *([] if bench.options.simulate else [[]]))
    link_rate = None if bench.options.simulate else jobs.pop().ask("link_rate", 1)
    for job in jobs:
        job.ask("hold", int(0.9 * bench.pool_bytes))
    # Each job has to leave the card once before the host has a copy of it.
    before = [job.ask("serve", 0.1) for job in jobs * 2]
    for job in jobs:
        job.tell("serve", 8)
    switches = bench.watch(jobs, 40)
    after = [job.answer() for job in jobs]
    bench.report(len(set(before + after)) == 1 and bool(switches), f"results: {before} before, and {after} after")
    if link_rate and switches:
        rate = statistics.median(size / seconds for size, seconds in switches)
        text = f"switch: {rate / 1e9:.1f} GB/s, {rate / link_rate:.0%} of the link's {link_rate / 1e9:.1f} GB/s one way"
        bench.report(rate >= 0.9 * link_rate, f"{text} (target: 90%)")


def overhead(bench: Bench) -> None:
    """Two such jobs take little longer together than in a row. Allocating, and pinning the swap, are timed too."""
    bench.serve("--max-turn", "10s")
    jobs = bench.start(*bench.tenants(1, 1))
    seconds, start = bench.options.job_seconds, time.monotonic()
    batches, alone = jobs[0].ask("job_for", bench.large_bytes, seconds, patience_s=seconds + 20)
    in_a_row_s = 2 * (time.monotonic() - start)
    jobs[0].ask("hold", 0)
    start = time.monotonic()
    for job in jobs:
        job.tell("job", bench.large_bytes, batches)
    bench.watch(jobs, 2 * in_a_row_s)
    together_s = time.monotonic() - start
    right = [job.answer() for job in jobs] == [alone] * 2
    text = f"overhead: {together_s:.2f} s together, {in_a_row_s:.2f} s for twice one alone"
    text += f": {together_s / in_a_row_s:.3f} times (target: 1.05){'' if right else ', with WRONG results'}"
    bench.report(right and together_s <= 1.05 * in_a_row_s, text)


def weights(bench: Bench) -> None:
    """Weights of 1 and 3 give throughputs of 1 to 3, side by side and in turns."""
    bench.serve("--max-turn", "1s")
    jobs = bench.start(*bench.tenants(1, 3))
    for name, size_bytes, seconds in ("side by side", bench.pool_bytes // 10, 4), ("swapping", bench.large_bytes, 14):
        for job in jobs:
            job.ask("hold", size_bytes)
        for job in jobs:
            job.tell("spin", seconds)
        light, heavy = (job.answer(seconds + 20) for job in jobs)
        start, end = max(light[0], heavy[0]), min(light[-1], heavy[-1])
        # Only whole rounds of turns count.
        rounds = [after for before, after in itertools.pairwise(light) if after - before > 0.7 and start < after < end]
        if len(rounds) > 1:
            start, end = rounds[0], rounds[-1]
        counts = [sum(start <= moment < end for moment in times) for times in (light, heavy)]
        ratio = counts[1] / max(1, counts[0])
        text = f"weights, {name}: {counts} batches in {end - start:.1f} s: 1 to {ratio:.2f} (target: 2.7 to 3.3)"
        bench.report(2.7 <= ratio <= 3.3, text)


def interactive(bench: Bench) -> None:
    """A swapped-out session of two thirds of the pool, which is 8 GiB, answers soon beside a busy neighbour."""
    bench.serve()
    notebook, neighbour = bench.start(*bench.tenants(1, 1))
    notebook.ask("hold", bench.pool_bytes * 2 // 3)
    expected = notebook.ask("digest")
    neighbour.ask("hold", int(0.86 * bench.pool_bytes))
    neighbour.tell("spin", 60)
    times, swapped, right = [], [], True
    # The second request comes just after the neighbour's turn has begun, which is the worst moment.
    for pause_s in 1.5, 0.7, 2:
        time.sleep(pause_s)
        session = next(session for session in bench.sessions() if session["tenant"] == "t0")
        swapped.append(session["gpus"][0]["swapped_bytes"] / GIB)
        start = time.monotonic()
        right &= notebook.ask("digest") == expected
        times.append(time.monotonic() - start)
    answers = ", ".join(f"{took:.2f} s with {size:.1f} GiB out" for took, size in zip(times, swapped, strict=True))
    text = f"interactive: {answers} (target: 2.5 s){'' if right else ', with WRONG results'}"
    bench.report(right and min(swapped) > 0 and max(times) <= 2.5, text)


def lone(bench: Bench) -> None:
    """A lone program launches as fast as through another build of Outboard, or else as on the local GPU."""
    before = bench.options.before or (bench.options.outboard if bench.options.simulate else None)
    runs = [
        [program, "run", *bench.simulation(), "--"] if program else [] for program in (bench.options.outboard, before)
    ]
    jobs = bench.start(*runs)
    rounds = [[job.ask("launch_rate", 1000 if bench.options.simulate else 20_000) for job in jobs] for _ in range(9)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    text = (
        f"lone: {ours:,.0f} launches a second, and {theirs:,.0f} {'with ' + before if before else 'on the local GPU'}"
    )
    bench.report(ours >= 0.95 * theirs, f"{text}: {ours / theirs:.2f} times (target: 1, less 5% for noise)")


STORIES: dict[str, Callable[[Bench], None]] = {
    it.__name__: it for it in (results, inference, interactive, weights, overhead, lone)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=os.path.abspath, help="the program to measure")
    parser.add_argument("stories", nargs="*", help=f"some of {', '.join(STORIES)}; all by default")
    parser.add_argument("--before", type=os.path.abspath, help="another build, for `lone` to compare with")
    parser.add_argument("--job-seconds", type=float, default=15, help="the length of each job of `overhead`")
    parser.add_argument("--simulate", action="store_true", help="use a simulated GPU, and no PyTorch")
    options = parser.parse_intermixed_args()
    if unknown := set(options.stories) - set(STORIES):
        parser.error(f"there is no story {unknown.pop()}; choose from {', '.join(STORIES)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if options.simulate:
        print("These figures are the simulator's, and say nothing about a GPU.")
    passed = True
    for name in options.stories or STORIES:
        start = time.monotonic()
        with contextlib.ExitStack() as stack:
            bench = Bench(options, stack)
            try:
                STORIES[name](bench)
            except (RuntimeError, OSError, subprocess.SubprocessError) as error:
                bench.report(False, f"{name}: {error}")
                bench.show_trouble()
        passed &= bench.passed
        print(f"     {name} took {time.monotonic() - start:.0f} s", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
