"""The list of uses, and how a use reports its numbers to the process that compares them."""

import json
import os
import time
from collections.abc import Callable

MARK = "@numbers "
# `cpu` lets the author of a PyTorch or JAX use try it on a machine with no GPU.
DEVICE = os.environ.get("USES_DEVICE", "cuda")
USES: dict[str, Callable[[], None]] = {}
REPORTED: dict[str, list[float]] = {}


def use(function):
    USES[function.__name__.replace("_", "-")] = function
    return function


def rounds():
    """Yields True once, and then again for as long as APPS_REPEAT_SECONDS says.

    A file with the running use's name in the folder APPS_RELEASED ends that sooner.
    """
    yield True
    end = time.monotonic() + float(os.environ.get("APPS_REPEAT_SECONDS", "0"))
    release = f"{os.environ.get('APPS_RELEASED', os.devnull)}/{os.environ['APPS_CASE']}"
    while time.monotonic() < end and not os.path.exists(release):
        yield True


def run_case(function):
    """Runs a use in rounds. One whose GPU work is in other processes has rounds of its own, so that those last."""
    os.environ["APPS_CASE"] = function.__name__.replace("_", "-")
    for _ in rounds():
        function()


def report(label, values):
    """Reports an array of any framework. A long one is folded into 32 weighted sums, so each element still counts."""
    import numpy

    flat = numpy.asarray(values.tolist() if hasattr(values, "tolist") else values, dtype=numpy.float64).ravel()
    assert flat.size, f"{label} is empty"
    if flat.size > 32:
        weighted = flat * numpy.random.default_rng(0).uniform(1, 2, flat.size)
        flat = numpy.array([part.sum() for part in numpy.array_split(weighted, 32)])
    assert REPORTED.setdefault(label, flat.tolist()) == flat.tolist(), f"{label} has changed since the first time"
    print(MARK + json.dumps([label, flat.tolist()]), flush=True)
