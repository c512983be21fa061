#!/usr/bin/env python3
"""Builds and runs the behaviour tests and the version matrix. docs/testing.md is the manual.

It needs Python's standard library, nvcc and a built `outboard` program, and neither cargo nor a network.
"""

import argparse
import os
import shlex
from pathlib import Path

from rig import TARGET_DIR, RigError, behaviour, exit_with, matrix, toolkits
from rig.cases import Case
from rig.disturbing import DISTURBANCES
from rig.runner import Options, run_cases
from rig.targets import LINKS, WAYS, has_gpu


def add_running_options(parser: argparse.ArgumentParser, default_ways: list[str]) -> None:
    parser.add_argument("filters", nargs="*", help="run only cases whose name contains one of these")
    parser.add_argument("--skip", action="append", default=[], help="leave out cases whose name contains this")
    parser.add_argument("--on", type=choices_of(WAYS), default=default_ways, help="any of native,gpu,sim")
    parser.add_argument("--link", type=choices_of(LINKS), default=list(LINKS), help="any of unix,tls (default: both)")
    parser.add_argument("--outboard", type=Path, default=TARGET_DIR / "debug/outboard", help="the program to test")
    parser.add_argument("--arch", type=int, default=90, help="the GPU's compute capability (default: 90)")
    parser.add_argument("--prefix", type=shlex.split, default=[], help="a command to put before Outboard's clients")
    parser.add_argument("-j", "--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="cases at once")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each case (default: 120)")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every case, its time and all its output")
    parser.add_argument("--logs", type=Path, help="keep the servers' logs in this folder")
    parser.add_argument(
        "--disturb", type=choices_of(DISTURBANCES), default=[], help="do these to the cases: any of move,park,restart"
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names and run nothing")


class choices_of:
    """An argument type: a comma-separated selection from `allowed`."""

    def __init__(self, allowed: tuple[str, ...]) -> None:
        self.allowed = allowed

    def __call__(self, text: str) -> list[str]:
        chosen = text.split(",")
        if not set(chosen) <= set(self.allowed):
            raise argparse.ArgumentTypeError(f"choose from {','.join(self.allowed)}")
        return chosen


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("nvcc", help="print the path of the tests' nvcc, fetching it if need be")
    behaviours = commands.add_parser("behaviour", help="run the behaviour tests")
    add_running_options(behaviours, ["sim"])
    behaviours.add_argument("--programs", type=int, default=100, help="how many programs to generate (default: 100)")
    cells = commands.add_parser("matrix", help="run one program built with each CUDA toolkit")
    add_running_options(cells, list(WAYS) if has_gpu() else ["sim"])
    versions = tuple(matrix.TOOLKITS)
    cells.add_argument("--toolkits", type=choices_of(versions), default=versions, help=f"any of {','.join(versions)}")
    folder = cells.add_mutually_exclusive_group()
    folder.add_argument("--build-into", type=Path, metavar="DIR", help="build the cells into DIR and run nothing")
    folder.add_argument("--built", type=Path, metavar="DIR", help="run the cells in DIR; needs no toolkit")
    return parser.parse_args()


def find_cases(arguments: argparse.Namespace) -> list[Case]:
    if arguments.command == "behaviour":
        toolkit = toolkits.default()
        return behaviour.cases(toolkit, arguments.arch, arguments.filters, arguments.jobs, arguments.programs)
    folder = arguments.built or arguments.build_into or TARGET_DIR / "matrix/cells"
    if not arguments.built:
        matrix.build(arguments.toolkits, arguments.arch, folder, arguments.jobs)
    return matrix.cases(folder)


def main() -> int:
    arguments = parse_arguments()
    if arguments.command == "nvcc":
        print(toolkits.default().nvcc)
        return 0
    cases = [
        case
        for case in find_cases(arguments)
        if any(text in case.name for text in arguments.filters or [""])
        and not any(text in case.name for text in arguments.skip)
    ]
    if not cases:
        raise RigError("no case matches; --list shows their names")
    if arguments.list or getattr(arguments, "build_into", None):
        print("\n".join(case.name for case in cases))
        return 0
    options = Options(
        ways=arguments.on,
        links=arguments.link,
        outboard=arguments.outboard.resolve(),
        prefix=arguments.prefix,
        jobs=arguments.jobs,
        timeout_s=arguments.timeout,
        verbose=arguments.verbose,
        logs=arguments.logs,
        disturbances=arguments.disturb,
    )
    return 0 if run_cases(cases, options) else 1


if __name__ == "__main__":
    exit_with(main)
