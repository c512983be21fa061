#!/usr/bin/env python3
"""Measures moving and parking between two servers on one card, and says whether each figure meets its target.

Run it as root on a machine with one NVIDIA GPU of 48 GB or more, PyTorch and nvcc. The parts that run tests/apps need
what those programs do; `kokkos` needs examples/kokkos built in its folder `build`.
"""

import argparse
import functools
import json
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from speed import HERE, STEP_SECONDS, free_port, output, running

APPS = HERE.parent / "tests/apps"
# How long programs run between two disturbances.
RUN_SECONDS = 0.3
ACTIONS = ("move", "park", "restart")
# A program repeats itself until it has met each action this often, or else for this long.
TIMES = 2
REPEAT_SECONDS = 60
# These end each session within a moment, so they may escape an action.
SHORT_LIVED = {"nvidia-smi", "device-assert-is-reported"}


class Pool:
    """Two servers, with an operator's address for each."""

    def __init__(self, stack: ExitStack, outboard: Path, folder: Path | None) -> None:
        self.outboard = outboard
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.addresses = []
        for name in "ab":
            state = ["--state-dir", folder / name]
            output(outboard, "serve", *state, "--listen", f"127.0.0.1:{free_port()}", "--detach")
            stack.callback(output, outboard, "stop", *state)
            self.addresses.append(output(outboard, "token", "create", "bench", "--operator", *state))
        self.run = [HERE / "without-gpu", outboard, "run", "--server", self.addresses[0], "--"]

    def attempt(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        command = [str(self.outboard), *arguments, "--server", ",".join(self.addresses)]
        return subprocess.run(command, capture_output=True, text=True, timeout=STEP_SECONDS, check=False)

    def do(self, *arguments: str) -> str:
        return output(self.outboard, *arguments, "--server", ",".join(self.addresses))

    def sessions(self) -> list[dict[str, Any]]:
        listed = json.loads(self.do("ps", "--json"))["sessions"]
        return [session for session in listed if session["state"] not in ("starting", "ending")]

    @contextmanager
    def job(self, kind: str, size_gib: float) -> Iterator["subprocess.Popen[str]"]:
        with running(*self.run, sys.executable, HERE / "moves_job.py", kind, size_gib) as process:
            assert process.stdout
            if process.stdout.readline() != "ready\n":
                sys.exit("the job did not start")
            yield process


def longest_pause_s(job: "subprocess.Popen[str]") -> float:
    assert job.stdin
    assert job.stdout
    print(file=job.stdin, flush=True)
    return float(job.stdout.readline())


def judge(what: str, value: float, most: float) -> bool:
    print(f"{'PASS' if value <= most else 'FAIL'} {what}: {value:.2f} (target: {most:.2f})", flush=True)
    return value <= most


def used_mib() -> int:
    return int(output("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"))


def parse_gib(text: str) -> float:
    number, unit = text.split()
    return float(number) / 1024 ** ["GiB", "MiB", "KiB", "B"].index(unit)


def move(pool: Pool, kind: str, size_gib: float) -> tuple[float, float]:
    """Moves a running job. Gives the longest step that the job saw, and the link's seconds for what had changed.

    The link's rate is that at which it has carried the job's memory before the pause.
    """
    with pool.job(kind, size_gib) as job:
        longest_pause_s(job)
        start = time.perf_counter()
        print(report := pool.do("move", pool.sessions()[-1]["id"]))
        seconds = time.perf_counter() - start
        figures = re.search(r"paused for (\S+) s, sent (.+) \((.+) in the pause\)", report)
        assert figures
        changed_gib = parse_gib(figures[3])
        gib_per_second = (parse_gib(figures[2]) - changed_gib) / (seconds - float(figures[1]))
        print(f"the move took {seconds:.1f} s, and sent {gib_per_second:.2f} GiB/s before the pause")
        return longest_pause_s(job), changed_gib / gib_per_second


def generate(pool: Pool, size_gib: float) -> bool:
    pause_s, _ = move(pool, "generate", size_gib)
    return judge("seconds that a generating model pauses", pause_s, 1)


def train(pool: Pool, size_gib: float) -> bool:
    pause_s, link_s = move(pool, "train", size_gib)
    return judge("seconds that training pauses", pause_s, 1 + link_s)


def park(pool: Pool, _: float) -> bool:
    # Each server starts a spare worker a second after the last was taken.
    time.sleep(2.5)
    before_mib = used_mib()
    with pool.job("rest", 8) as job:
        print(pool.do("park", pool.sessions()[-1]["id"]))
        time.sleep(1)
        is_off = judge("MiB that a parked session holds", used_mib() - before_mib, 0)
        return judge("seconds until a parked session of 8 GiB answers", longest_pause_s(job), 2.5) and is_off


def journal(pool: Pool, _: float) -> bool:
    """A move sends the journal, so its bytes show whether that has grown."""
    sent_mib = []
    with pool.job("churn", 0) as job:
        assert job.stdout
        for steps, total in (1000, 1000), (1_000_000, 1_001_000):
            print(steps, file=job.stdin, flush=True)
            if int(job.stdout.readline()) != total:
                sys.exit("the job has lost count")
            print(report := pool.do("move", pool.sessions()[-1]["id"]))
            sent_mib.append(1024 * parse_gib(re.findall(r"sent (.+) \(", report)[0]))
    return judge("MiB by which a million steps make a move larger", sent_mib[1] - sent_mib[0], 0.1)


def command_lines_up_from(pid: int) -> Iterator[str]:
    """The command lines of a process and its ancestors. A process that is ending has none."""
    with suppress(OSError, ValueError):
        while command := Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " "):
            yield command
            pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def name_of_program(pid: int) -> str | None:
    """The name of the program of tests/apps that a process belongs to. Each MPI rank counts as a program."""
    with suppress(OSError):
        if rank := re.search(rb"\bOMPI_COMM_WORLD_RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes()):
            return f"rank-{int(rank[1])}"
    for command in command_lines_up_from(pid):
        if name := re.search(r"--case (\S+)|(llama-server|vllm_tokens)\b", command):
            return name[1] or name[2]
        if framework := re.search(r"profiles\.py (\w+)", command):
            return f"{framework[1]}-profiler"
    return None


class Disturber:
    """Works in rounds. Each moves all sessions, parks them all, and restarts both servers."""

    def __init__(self, pool: Pool, released: Path) -> None:
        self.pool = pool
        self.released = released
        self.outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.refusals: list[str] = []

    def programs(self) -> dict[str, str]:
        """One session's id for each program that has any, by the program's name. Its other sessions move with that."""
        found: dict[str, str] = {}
        for session in self.pool.sessions():
            if name := name_of_program(session["process"]["pid"]):
                found.setdefault(name, session["id"])
        return found

    def disturb(self, action: str, name: str, session: str) -> None:
        ended = self.pool.attempt(action, session)
        if ended.returncode == 0:
            self.outcomes[name][action] += 1
        elif "it has ended" not in ended.stderr and self.programs().get(name) == session:
            self.refusals.append(f"{name}: {ended.stderr.strip().splitlines()[-1]}")

    def run_round(self, threads: ThreadPoolExecutor) -> None:
        for action in "move", "park":
            programs = self.programs()
            list(threads.map(functools.partial(self.disturb, action), programs, programs.values()))
            time.sleep(RUN_SECONDS)
        before = self.programs()
        list(threads.map(functools.partial(output, self.pool.outboard, "restart", "--server"), self.pool.addresses))
        for name, _ in before.items() & self.programs().items():
            self.outcomes[name]["restart"] += 1
        for name in self.satisfied():
            (self.released / name).touch()

    def satisfied(self) -> set[str]:
        """The programs that have met each action often enough."""
        return {name for name, counts in self.outcomes.items() if min(counts[action] for action in ACTIONS) >= TIMES}


def run_disturbed(pool: Pool, command_for: Callable[[list[object]], list[object]]) -> bool:
    """Runs programs that check their own results. `command_for` makes their command from the prefix for Outboard."""
    with tempfile.TemporaryDirectory() as released:
        disturber = Disturber(pool, Path(released))
        prefix = [*pool.run, "env", f"APPS_REPEAT_SECONDS={REPEAT_SECONDS}", f"APPS_RELEASED={released}"]
        # The programs print straight to this output, so a run that is cut off still says how far it got.
        with running(*command_for(prefix), stdout=None) as process, ThreadPoolExecutor(64) as threads:
            while process.poll() is None:
                disturber.run_round(threads)
    print(*disturber.refusals, sep="\n")
    for name, counts in sorted(disturber.outcomes.items()):
        print(f"{name:40}", *(f"{counts[action]:3} {action}s" for action in ACTIONS))
    spared = disturber.outcomes.keys() - disturber.satisfied() - SHORT_LIVED
    verdicts = judge("refusals", len(disturber.refusals), 0), judge("programs disturbed too seldom", len(spared), 0)
    return all(verdicts) and bool(disturber.outcomes) and process.returncode == 0


def apps(pool: Pool, _: float) -> bool:
    return run_disturbed(pool, lambda prefix: [*prefix, sys.executable, APPS / "apps.py"])


def run_through(pool: Pool, program: str, *options: object) -> bool:
    """Runs a program of tests/apps that takes the prefix for Outboard as its option `--through`."""
    command = [sys.executable, APPS / program, *options, "--through"]
    return run_disturbed(pool, lambda prefix: [*command, shlex.join(map(str, prefix))])


def uses(pool: Pool, _: float) -> bool:
    # A program that waited for a free job would need rounds of its own.
    return run_through(pool, "uses.py", "--jobs", 24)


def profile(pool: Pool, framework: str) -> bool:
    return run_disturbed(pool, lambda prefix: [*prefix, sys.executable, APPS / "profiles.py", framework])


def profiles(pool: Pool, _: float) -> bool:
    return profile(pool, "torch") & profile(pool, "jax")


def kokkos(pool: Pool, _: float) -> bool:
    return run_through(pool, "kokkos.py", HERE.parent / "examples/kokkos/build/squares", "--seconds", 40)


def mps(pool: Pool, _: float) -> bool:
    # It needs servers with small cards, so it starts and disturbs its own.
    return subprocess.run([sys.executable, APPS / "mps.py", pool.outboard], check=False).returncode == 0


def llama(pool: Pool, _: float) -> bool:
    return run_through(pool, "llama.py", "--models", 1, "--rounds", 20, "--layers", 8)


def vllm(pool: Pool, _: float) -> bool:
    return run_through(pool, "vllm_tokens.py")


def main() -> int:
    timed, disturbed = (park, generate, train, journal), (apps, uses, profiles, kokkos, mps, llama, vllm)
    parts = {part.__name__: part for part in (*timed, *disturbed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outboard", type=lambda path: Path(path).resolve(), help="the program to measure")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--size", type=float, default=14.9, help="of the jobs that move, in GiB")
    parser.add_argument("--state-dirs", type=Path, help="a folder in which the servers' state and logs are kept")
    options = parser.parse_args()
    # The servers are detached, so only an orderly exit stops them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        pool = Pool(stack, options.outboard, options.state_dirs)
        verdicts = [parts[name](pool, options.size) for name in options.parts]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
