#!/usr/bin/env python3
"""Tests the packages that `cargo xtask dist` made, outside the checkout. docs/releasing.md is the manual."""

import argparse
import dataclasses
import platform
import tempfile
from pathlib import Path

from rig import (
    TARGET_DIR,
    RigError,
    containers,
    exit_with,
    packages_clients,
    packages_installs,
    packages_programs,
    packages_release,
)
from rig.cases import Case
from rig.runner import Options, run_cases
from rig.targets import LINKS
from rig.toolkits import run_tool


def unpack(dist: Path, architecture: str, folder: Path) -> Path | None:
    """Both tarballs of `architecture` in one new folder, if they were made."""
    tarballs = list(dist.glob(f"*-{architecture}.tar.gz"))
    (folder / architecture).mkdir()
    for tarball in tarballs:
        run_tool(["tar", "-xf", tarball, "--strip-components=1", "-C", folder / architecture])
    return folder / architecture if tarballs else None


def main() -> int:
    parser = argparse.ArgumentParser(prog="cargo xtask packages", description=__doc__)
    parser.add_argument("filters", nargs="*", help="run only cases whose name contains one of these")
    parser.add_argument("--dist", type=Path, default=TARGET_DIR / "dist", help="the folder of the packages")
    parser.add_argument("--git", action="store_true", help="also `cargo install` the last commit: a whole build")
    parser.add_argument("--on", choices=["sim", "gpu"], default="sim", help="what the clients' server has")
    parser.add_argument("--arch", type=int, default=90, help="the GPU's compute capability (default: 90)")
    parser.add_argument("--if-possible", action="store_true", help="succeed if this machine cannot run containers")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every case and its time")
    arguments = parser.parse_args()
    if obstacle := containers.obstacle() if platform.machine() == "x86_64" else "it needs an x86-64 machine":
        print(f"The packages were not tested: {obstacle}")
        return 0 if arguments.if_possible else 1

    def chosen(cases: list[Case]) -> list[Case]:
        return [case for case in cases if any(text in case.name for text in arguments.filters or [""])]

    with tempfile.TemporaryDirectory(prefix="outboard-packages-") as folder:
        native, aarch64 = (unpack(arguments.dist, it, Path(folder)) for it in ("x86_64", "aarch64"))
        if not native:
            raise RigError(f"{arguments.dist} holds no x86-64 packages; make them with `cargo xtask dist`")
        if not aarch64:
            print(f"aarch64 is not tested: {arguments.dist} holds no packages for it")
        programs = packages_programs.for_containers(arguments.arch)
        mounts = [f"--volume={arguments.dist.resolve()}:/dist:ro", f"--volume={programs}:/programs:ro"]
        clients = chosen(packages_clients.cases(mounts, aarch64, arguments.arch, arguments.filters))
        installs = chosen(
            packages_installs.cases(mounts, arguments.git) + packages_release.cases(arguments.dist, mounts)
        )
        if not clients and not installs:
            raise RigError("no case matches")
        options = Options([arguments.on], list(LINKS), native / "bin/outboard", [], 2, 300, arguments.verbose, None)
        # Installations start servers of their own, so they need none from the runner.
        runs = [(clients, options), (installs, dataclasses.replace(options, ways=["native"]))]
        verdicts = [run_cases(cases, options) for cases, options in runs if cases]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    exit_with(main)
