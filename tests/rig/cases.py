"""What a case is, and the cases that a test program holds."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .targets import Target
from .toolkits import run_tool

# The status with which a program says that the machine lacks what the case needs.
SKIPPED_STATUS = 77
# The values of USERFAULTFD with which a program restricts itself, as tests/cuda/support/userfaultfd.h describes.
USERFAULTFD_LIMITS = ("unprivileged", "forbidden")


class Failed(Exception):
    """The case failed. The message holds the evidence."""


class Skipped(Exception):
    """The machine lacks what the case needs."""


@dataclass(frozen=True)
class Case:
    name: str
    # Returns the case's output, or raises Failed or Skipped.
    run: Callable[[Target], str]
    # Words described in tests/cuda/support/check.h.
    tags: frozenset[str] = frozenset()

    def suits(self, target: Target) -> bool:
        if target.server is None:
            return "outboard" not in self.tags
        return target.link == "unix" or "one-host" not in self.tags


def cases_of(program: Path, subject: str = "", *more_tags: str) -> list[Case]:
    found = []
    for line in run_tool([program, "--list"]).splitlines():
        name, *words = line.split()
        tags = frozenset([*words, *more_tags])
        found.append(Case(f"{subject or program.name}.{name}", partial(run_program, [str(program), name], tags), tags))
    return found


def run_program(command: list[str], tags: frozenset[str], target: Target) -> str:
    env = dict(tag.split("=", 1) for tag in tags if "=" in tag)
    return checked_output(target, command, ["--gpus", "all"] if "all-gpus" in tags else [], env)


def checked_output(target: Target, command: list[str], flags: list[str], env: dict[str, str]) -> str:
    """Runs `command` on `target`, with `flags` for `outboard run`. It must succeed."""
    with target.start(command, flags, env) as process:
        status = process.wait(target.timeout_s)
        if status is None:
            # The program answers with the line that it is stuck at.
            process.signal(signal.SIGTERM)
            process.wait(2)
        output = process.output()
    if status is None:
        raise Failed(f"{output}no end after {target.timeout_s:g} s")
    if status == SKIPPED_STATUS:
        raise Skipped(output.strip())
    if status < 0:
        raise Failed(f"{output}killed by {signal.Signals(-status).name}")
    if status != 0:
        raise Failed(output if status == 1 and output else f"{output}exit status {status}")
    return output
