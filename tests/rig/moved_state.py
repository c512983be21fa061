"""Moves a session to a second server while it has something unusual. Each case is a case of another subject that calls
`await_move`, and must give its right results whether the move is made or refused."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from .cases import SKIPPED_STATUS, Case, Failed, Skipped
from .network import finish
from .processes import Process, eventually
from .product import ask, own_server
from .targets import Target

MOVED = "Moved session"
# By subject and case: what `move` may say.
OUTCOMES = {
    "special_arrays": {
        "compressed": [MOVED],
        "planes": [MOVED],
        "packed_video": [MOVED],
        "sparse": ["it has mapped memory into a sparse array"],
    },
    "device_graphs": {
        "fire_and_forget_and_tail_launches": [MOVED, "chose another address or handle"],
        "kernel_updates_later_nodes": ["its kernels can update a graph's nodes"],
    },
    "launches": {"heap_of_the_device": ["its kernels can call malloc"]},
}


def cases(program: Path) -> list[Case]:
    tags = frozenset({"outboard"})
    return [
        Case(f"{program.name}.{name}_across_a_move", partial(move_during, [str(program), name], outcomes), tags)
        for name, outcomes in OUTCOMES.get(program.name, {}).items()
    ]


def move_during(command: list[str], outcomes: list[str], target: Target) -> str:
    """Only a session over TLS can go to another server, so the case takes that whichever link the target has."""
    target = replace(target, link="tls")
    with own_server(target) as (server, target), own_server(target) as (_, other):
        moved = server.state_dir.with_name("moved")
        with target.start(command, [], {"MOVED_FILE": str(moved)}) as client:
            eventually(lambda: "holding" in client.output() or client.wait(0) is not None, target.timeout_s)
            if client.wait(0) in (0, SKIPPED_STATUS):
                raise Skipped(client.output().strip() or "the GPU lacks what the case is about")
            sessions = [session["id"] for session in ask(server, "ps")["sessions"]]
            move = [str(server.outboard), "move", *sessions, "--server", target.address, "--to", other.address]
            with Process(move, server.env) as mover:
                mover.wait(target.timeout_s)
                said = mover.output()
            if not any(outcome in said for outcome in outcomes):
                raise Failed(f"{client.output()}expected one of {outcomes} in: {said}")
            return said + finish(client, moved, target)
