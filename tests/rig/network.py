"""Cases about bad networks and several servers. Their clients are the helpers in tests/cuda/network.cu."""

import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from relay import Relay

from . import TESTS_DIR
from .cases import Case, Failed, checked_output
from .costs import MIB, bytes_both_ways, expect_between
from .processes import Process, eventually
from .product import ask, bytes_in_use, expect, first_of_each, own_server, wait_until_holding
from .targets import Target, free_port
from .toolkits import run_tool

CUTS = 100


def cases(program: Path) -> list[Case]:
    checks = [
        computation_survives_100_cuts,
        relay_command_cuts_by_time,
        one_process_copies_between_two_servers,
        large_copies_go_from_server_to_server_also_after_a_move,
        copies_pass_through_the_client_if_servers_cannot_meet,
    ]
    tags = frozenset({"outboard"})
    return [Case(f"network.{check.__name__}", partial(check, str(program)), tags) for check in checks]


def finish(client: Process, stop: Path, target: Target) -> str:
    stop.touch()
    if (status := client.wait(target.timeout_s)) != 0:
        raise Failed(f"{client.output()}the client's exit status is {status}")
    return client.output()


def computation_survives_100_cuts(program: str, target: Target) -> str:
    """Only TLS can be cut, so the target's link chooses the seed and nothing else."""
    seed = 1 if target.link == "tls" else 2
    with own_server(target) as (server, target):
        stop = server.state_dir.with_name("stop")
        with (
            Relay(server.create_token("relayed"), seed, every_bytes=400_000, most_cuts=CUTS) as relay,
            replace(target, address=relay.address).start([program, "checked_rounds", str(stop)], [], {}) as client,
        ):
            eventually(lambda: relay.counts["cuts"] == CUTS or client.wait(0) is not None, target.timeout_s)
            output = finish(client, stop, target)
        expect("cuts", relay.counts["cuts"], CUTS)
        if min(relay.counts["inside up"], relay.counts["inside down"]) < 10:
            raise Failed(f"too few cuts fell inside transfers: {relay.report()}")
        return f"{output}{relay.report()}\n"


def relay_command_cuts_by_time(program: str, target: Target) -> str:
    with own_server(target) as (server, target):
        stop = server.state_dir.with_name("stop")
        relay = [sys.executable, str(TESTS_DIR / "relay.py"), "--every-seconds", "0.2", "--cuts", "3", "--"]
        run = [*target.prefix, str(server.outboard), "run", "--", program, "checked_rounds", str(stop)]
        with Process(relay + run, server.env | {"OUTBOARD_SERVER": server.create_token("relayed")}) as client:
            eventually(lambda: bytes_in_use(server) or client.wait(0) is not None, target.timeout_s)
            client.wait(3)
            output = finish(client, stop, target)
        expect(f"{output!r} reports cuts", bool(re.search(r"^relay: [123] cuts", output, re.MULTILINE)), True)
        return output


def one_process_copies_between_two_servers(program: str, target: Target) -> str:
    """Each server offers the first GPU of the machine, so one card is enough."""
    with own_server(target) as (first, target), own_server(target) as (second, other):
        stop = first.state_dir.with_name("stop")
        flags = ["--server", other.address, "--gpus", "all"]
        with target.start([program, "two_servers", str(stop)], flags, first_of_each(target)) as client:
            wait_until_holding(client, target)
            expect("sessions on each server", [len(ask(each, "ps")["sessions"]) for each in (first, second)], [1, 1])
            return finish(client, stop, target)


def large_copies_go_from_server_to_server_also_after_a_move(program: str, target: Target) -> str:
    """Only a session over TLS can go to another server, so the case takes that whichever link the target has."""
    target = replace(target, link="tls")
    with own_server(target) as (first, target), own_server(target) as (_, second), own_server(target) as (_, third):
        moved = first.state_dir.with_name("moved")
        flags = ["--server", second.address, "--gpus", "all", "--stats"]
        env = first_of_each(target) | {"MOVED_FILE": str(moved)}
        with target.start([program, "large_peer_copies", "40"], flags, env) as client:
            wait_until_holding(client, target)
            session = ask(first, "ps")["sessions"][0]["id"]
            run_tool([first.outboard, "move", session, "--server", target.address, "--to", third.address], first.env)
            said = finish(client, moved, target)
    expect_between("bytes through the client, of 160 MiB", bytes_both_ways(said), 1, MIB)
    return said


def copies_pass_through_the_client_if_servers_cannot_meet(program: str, target: Target) -> str:
    """Over Unix sockets, a server knows only the port that the other advertises, at which nothing listens."""
    target = replace(target, link="unix")
    wrong = ["--advertise", f"127.0.0.1:{free_port()}"]
    with own_server(target, None, wrong) as (_, target), own_server(target, None, wrong) as (_, second):
        flags = ["--server", second.address, "--gpus", "all"]
        said = checked_output(target, [program, "large_peer_copies", "3"], flags, first_of_each(target))
    expect(f"lines in {said!r}", said.count("outboard: copies between two GPUs pass through this machine: "), 2)
    return said
