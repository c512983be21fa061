"""NCCL's network plugin between two servers, and its faults. The ranks are those of tests/cuda/nccl_plugin.cu."""

import os
import re
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .cases import Case, Failed, checked_output
from .costs import MIB, bytes_both_ways, expect_between
from .nccl import LOST, REFUSAL
from .processes import Process, eventually
from .product import ask, expect, first_of_each, own_server
from .targets import Server, Target, free_port
from .toolkits import run_tool

FLAGS = ["--gpus", "all"]
FOR_EVER = 1 << 30
# Every other round sends this much.
LARGE_BYTES = 4 * MIB
# The start of a peer connection's preamble, and a server's answer to it, as docs/link.md gives them.
PEER_PREAMBLE = b"OUTBOARD\x01\x00\x03" + bytes(5)
ACCEPTED = b"OUTBOARD\x01\x00\x80\x00"


def cases(program: Path) -> list[Case]:
    checks = [
        data_goes_from_server_to_server,
        connection_outlives_restarts_and_refuses_a_move,
        lost_rank_is_an_error,
        lost_worker_is_an_error,
        servers_that_cannot_meet_are_named,
        connection_that_nobody_has_arranged_is_closed,
    ]
    tags = frozenset({"outboard"})
    return [Case(f"nccl_plugin.{check.__name__}", partial(check, str(program)), tags) for check in checks]


@dataclass(frozen=True)
class TwoServers:
    sender: Server
    receiver: Server
    target: Target

    @property
    def env(self) -> dict[str, str]:
        return first_of_each(self.target) | {"NCCL_NET_PLUGIN": "outboard"}

    def receiving_session(self, pid: int) -> Any:
        return next(it for it in ask(self.receiver, "ps")["sessions"] if it["process"]["pid"] == pid)

    @contextmanager
    def endless_ranks(self, program: str) -> Iterator[tuple[Process, int]]:
        """Also gives the pid of the rank that receives, once it does."""
        with self.target.start([program, "ranks", str(FOR_EVER)], FLAGS, self.env) as ranks:
            pid = int(await_line(ranks, self.target, r"(\d+) receiving")[1])
            yield ranks, pid


@contextmanager
def two_servers(target: Target, receiver_flags: Sequence[str] = ()) -> Iterator[TwoServers]:
    with own_server(target) as (sender, first), own_server(target, None, receiver_flags) as (receiver, second):
        yield TwoServers(sender, receiver, replace(first, address=f"{first.address},{second.address}"))


def await_line(process: Process, target: Target, pattern: str) -> re.Match[str]:
    eventually(lambda: re.search(pattern, process.output()) or process.wait(0) is not None, target.timeout_s)
    if not (found := re.search(pattern, process.output())):
        raise Failed(f"{process.output()}no line has {pattern!r}")
    return found


def data_goes_from_server_to_server(program: str, target: Target) -> str:
    def bytes_through_ranks(rounds: int) -> int:
        said = checked_output(pool.target, [program, "ranks", str(rounds)], [*FLAGS, "--stats"], pool.env)
        return bytes_both_ways(said)

    with two_servers(target) as pool:
        # The first run fills the servers' caches of code.
        _, few, many = (bytes_through_ranks(rounds) for rounds in (4, 4, 44))
    expect_between("bytes through the ranks for 40 more rounds", many - few, 1, 20 * LARGE_BYTES // 100)
    return ""


def connection_outlives_restarts_and_refuses_a_move(program: str, target: Target) -> str:
    """Only a session over TLS can go to another server, so the case takes that whichever link the target has."""
    target = replace(target, link="tls")
    with two_servers(target) as pool, pool.target.start([program, "ranks", "200"], FLAGS, pool.env) as ranks:
        pid = int(await_line(ranks, target, r"(\d+) receiving")[1])
        # The ranks cannot finish meanwhile.
        os.kill(pid, signal.SIGSTOP)
        for server in pool.sender, pool.receiver:
            run_tool([server.outboard, "restart", "--state-dir", server.state_dir], server.env)
        session = pool.receiving_session(pid)["id"]
        move = [str(pool.receiver.outboard), "move", session, "--server", pool.target.address]
        with Process(move, pool.receiver.env) as mover:
            await_line(mover, target, "NCCL has network connections to it")
        os.kill(pid, signal.SIGCONT)
        expect(f"{ranks.output()}the status", ranks.wait(target.timeout_s), 0)
        return ranks.output()


def lost_rank_is_an_error(program: str, target: Target) -> str:
    with two_servers(target) as pool, pool.endless_ranks(program) as (ranks, pid):
        os.kill(pid, signal.SIGKILL)
        await_line(ranks, target, f"{LOST}.*\na message failed with 6")
        return ranks.output()


def lost_worker_is_an_error(program: str, target: Target) -> str:
    with two_servers(target) as pool, pool.endless_ranks(program) as (ranks, pid):
        # Its own rank is kept from telling the other.
        os.kill(pid, signal.SIGSTOP)
        os.kill(pool.receiving_session(pid)["worker_pid"], signal.SIGKILL)
        await_line(ranks, target, f"{LOST}.*\na message failed with 6")
        return ranks.output()


def servers_that_cannot_meet_are_named(program: str, target: Target) -> str:
    """The ranks use Unix sockets, so the sender's server knows only the advertised port, at which nothing listens."""
    wrong = f"127.0.0.1:{free_port()}"
    with two_servers(replace(target, link="unix"), ["--advertise", wrong]) as pool:
        sender = f"unix:{pool.sender.state_dir}/outboard.sock"
        with pool.target.start([program, "ranks", "1"], FLAGS, pool.env) as ranks:
            await_line(
                ranks, target, f"{REFUSAL}the server {sender} .* cannot reach {wrong}.*\nconnecting failed with 2"
            )
            return ranks.output()


def connection_that_nobody_has_arranged_is_closed(program: str, target: Target) -> str:
    with two_servers(target) as pool, pool.endless_ranks(program) as (ranks, pid):
        session = pool.receiving_session(pid)["id"]
        port = urlsplit(pool.receiver.create_token("stranger")).port
        with socket.create_connection(("127.0.0.1", port), target.timeout_s) as stranger:
            stranger.sendall(PEER_PREAMBLE + bytes.fromhex(session) + bytes(12))
            expect("all that the stranger gets", stranger.makefile("rb").read(), ACCEPTED)
        expect(f"{ranks.output()}the ranks' status", ranks.wait(0.2), None)
        return ranks.output()
