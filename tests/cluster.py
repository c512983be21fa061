#!/usr/bin/env python3
"""Starts a one-node Kubernetes cluster, runs the cases that need one, and leaves nothing behind."""

import argparse
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType

from rig import (
    TARGET_DIR,
    RigError,
    cluster,
    cluster_containers,
    cluster_plugin,
    cluster_sweeps,
    exit_with,
    swarm,
    swarm_launchers,
    toolkits,
)

# Each has `CASES`, and `cases(cluster, outboard)`, a context manager that gives them by name, ready to call. It may
# have `fetch()`, which is called while there is still a network.
SUBJECTS: dict[str, ModuleType] = {
    "sweeps": cluster_sweeps,
    "mpi": swarm_launchers,
    "swarm": swarm,
    "plugin": cluster_plugin,
    "containers": cluster_containers,
}


def matches(name: str, filters: list[str]) -> bool:
    return any(text in name for text in filters or [""])


def subjects(filters: list[str]) -> dict[str, ModuleType]:
    """Those with a case to run."""
    return {
        subject: module
        for subject, module in SUBJECTS.items()
        if any(matches(f"{subject}.{case.__name__}", filters) for case in module.CASES)
    }


def run_cases(node: cluster.Cluster, outboard: Path, filters: list[str]) -> bool:
    passed = failed = 0
    for subject, module in subjects(filters).items():
        with module.cases(node, outboard) as cases:
            for name, case in ((f"{subject}.{name}", case) for name, case in cases.items()):
                if matches(name, filters):
                    start = time.monotonic()
                    try:
                        case()
                        passed += 1
                        print(f"ok   {name} ({time.monotonic() - start:.0f} s)", flush=True)
                    except Exception:
                        failed += 1
                        print(f"FAIL {name}\n{traceback.format_exc()}{node.kubectl('get', 'jobs,pods')}", flush=True)
    print(f"{passed} passed, {failed} failed")
    return passed > 0 and not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="run only cases whose name contains one of these")
    parser.add_argument("--outboard", type=Path, default=TARGET_DIR / "debug/outboard", help="the program to test")
    parser.add_argument("--if-possible", action="store_true", help="succeed if this machine cannot hold a cluster")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        if obstacle := cluster.obstacle():
            print(f"The cluster's cases were not run: {obstacle}")
            return 0 if arguments.if_possible else 1
        # Inside there is no network.
        cluster.fetch()
        toolkits.default()
        for module in subjects(arguments.filters).values():
            getattr(module, "fetch", lambda: None)()
        return cluster.run_in_namespaces([*sys.argv, "--inside"])
    node, start = cluster.Cluster(*cluster.fetch()), time.monotonic()
    try:
        node.start()
    except RigError as error:
        raise RigError(f"{error}\n{node.logs()}") from None
    print(f"The cluster was ready in {time.monotonic() - start:.0f} s", flush=True)
    return 0 if run_cases(node, arguments.outboard.resolve(), arguments.filters) else 1


if __name__ == "__main__":
    exit_with(main)
