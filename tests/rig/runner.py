"""Running cases on targets, and judging the outcomes against the list of known gaps."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from . import TESTS_DIR, RigError, processes
from .cases import Case, Failed, Skipped
from .disturbing import Disturber
from .targets import Server, Target, serve

KNOWN_GAPS = TESTS_DIR / "known-gaps.txt"
SHOWN_LINES = 14
# Ending a run kills its cases, and how they take that says nothing about them.
_ending = threading.Event()


@dataclass(frozen=True)
class Options:
    ways: list[str]
    links: list[str]
    outboard: Path
    prefix: list[str]
    jobs: int
    timeout_s: float
    verbose: bool
    logs: Path | None
    disturbances: Sequence[str] = ()


@dataclass(frozen=True)
class Gap:
    targets: str
    cases: str
    reason: str


def read_gaps() -> list[Gap]:
    gaps = []
    for number, line in enumerate(KNOWN_GAPS.read_text().splitlines(), 1):
        if line.strip() and not line.startswith("#"):
            if len(fields := line.split(None, 2)) != 3:
                raise RigError(f"{KNOWN_GAPS}:{number}: write the targets, the case and the reason")
            gaps.append(Gap(*fields))
    return gaps


def run_cases(cases: list[Case], options: Options) -> bool:
    """Runs every case on every target, prints what went wrong and the totals, and says whether all is well."""
    gaps = read_gaps()
    totals: Counter[str] = Counter()
    for way in options.ways:
        started = time.monotonic()
        with ExitStack() as stack:
            if way == "native":
                targets = [Target(way, options.timeout_s)]
            else:
                server = stack.enter_context(serve(options.outboard, way))
                stack.callback(keep_log, server, way, options.logs)
                targets = [
                    Target(way, options.timeout_s, server, link, server.address(link), tuple(options.prefix))
                    for link in options.links
                ]
            disturber = None
            if way != "native" and options.disturbances:
                other = stack.enter_context(serve(options.outboard, way))
                stack.callback(keep_log, other, f"{way}-other", options.logs)
                disturber = stack.enter_context(Disturber([server, other], options.disturbances))
            runs = [(case, target) for case in cases for target in targets if case.suits(target)]
            verdicts = run_all([run for run in runs if "alone" not in run[0].tags], options.jobs, gaps, options.verbose)
            # These read the card's free memory, which moves while workers end and the next spare starts.
            time.sleep(3 if way == "gpu" else 0)
            verdicts += run_all([run for run in runs if "alone" in run[0].tags], 1, gaps, options.verbose)
            if disturber and not disturber.finish():
                verdicts["failed"] += 1
            if way != "native" and (status := server.process.wait(0)) is not None:
                print(f"FAIL {way}: the server ended with status {status}\n{excerpt(server.process.output())}")
                verdicts["failed"] += 1
        print(f"{way}: {summary(verdicts)} in {time.monotonic() - started:.0f} s", flush=True)
        totals += verdicts
    print(summary(totals))
    return not totals["failed"]


def keep_log(server: Server, way: str, folder: Path | None) -> None:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"server-{way}.log").write_text(server.process.output())


def run_all(runs: list[tuple[Case, Target]], jobs: int, gaps: list[Gap], verbose: bool) -> Counter[str]:
    pool = ThreadPoolExecutor(jobs)
    try:
        return Counter(pool.map(lambda run: run_one(run[0], run[1], gaps, verbose), runs))
    except BaseException:
        _ending.set()
        pool.shutdown(wait=False, cancel_futures=True)
        processes.kill_all()
        raise
    finally:
        pool.shutdown()


def run_one(case: Case, target: Target, gaps: list[Gap], verbose: bool) -> str:
    gap = next(
        (gap for gap in gaps if fnmatchcase(case.name, gap.cases) and fnmatchcase(target.name, gap.targets)), None
    )
    started = time.monotonic()
    note = ""
    try:
        verdict, output = "passed", case.run(target)
        if gap:
            verdict, output = "failed", f"it passes now: take it out of tests/{KNOWN_GAPS.name}"
    except Skipped as reason:
        verdict, output, note = "skipped", "", f": {reason}"
    except (Failed, RigError) as evidence:
        verdict, output, note = (
            ("known gaps", str(evidence), f": {gap.reason}") if gap else ("failed", str(evidence), "")
        )
    if _ending.is_set():
        verdict, output, note = "skipped", "", ": the run was ended meanwhile"
    if verbose or verdict != "passed":
        label = {"passed": "ok  ", "failed": "FAIL", "skipped": "skip", "known gaps": "gap "}[verdict]
        seconds = f" ({time.monotonic() - started:.1f} s)" if verbose else ""
        shown = excerpt(output, verbose) if verbose or verdict == "failed" else ""
        print(f"{label} {target.name} {case.name}{seconds}{note}\n{shown}", end="", flush=True)
    return verdict


def excerpt(output: str, whole: bool = False) -> str:
    lines = output.splitlines()
    if not whole and len(lines) > SHOWN_LINES:
        lines[SHOWN_LINES - 3 : -2] = [f"... {len(lines) - SHOWN_LINES + 1} more lines; -v shows them"]
    return "".join(f"    {line}\n" for line in lines)


def summary(verdicts: Counter[str]) -> str:
    shown = ["passed", "failed", *(verdict for verdict in ("skipped", "known gaps") if verdicts[verdict])]
    return ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in shown)
