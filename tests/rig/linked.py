"""What the worker does with kernels that launch kernels. The client is tests/cuda/linked.cu."""

from functools import partial
from pathlib import Path

from .cases import Case, checked_output
from .processes import eventually
from .product import RELEASE_S, ask, expect, own_server
from .targets import Target


def cases(program: Path) -> list[Case]:
    check = kernels_that_launch_kernels_are_never_batched
    return [Case(f"{program.name}.{check.__name__}", partial(check, str(program)), frozenset({"outboard"}))]


def kernels_that_launch_kernels_are_never_batched(program: str, target: Target) -> str:
    with own_server(target, {"OUTBOARD_BATCHING": "always", "OUTBOARD_LOG": "debug"}) as (server, target):
        checked_output(target, [program, "calls_and_launches_from_the_device"], [], {})
        eventually(lambda: not ask(server, "ps")["sessions"], RELEASE_S)
        expect("graphs that the worker has made", server.process.output().count("is now a graph"), 0)
    return ""
