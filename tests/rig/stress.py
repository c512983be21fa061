"""Clients that press against a server's limits. They are the helpers in tests/cuda/stress.cu."""

import os
import re
import signal
from functools import partial
from pathlib import Path

from .cases import Case, Failed, checked_output
from .costs import MIB, expect_between
from .processes import eventually
from .product import expect, only_worker, own_server, wait_until_holding
from .targets import Target


def cases(program: Path) -> list[Case]:
    checks = [
        uploads_keep_to_the_limit_on_host_memory,
        graphs_give_their_buffers_back,
        reaching_a_limit_fails_the_call_and_spoils_nothing,
        program_stopped_inside_a_graph_is_swapped_out,
    ]
    return [Case(f"stress.{check.__name__}", partial(check, str(program)), frozenset({"outboard"})) for check in checks]


def status_bytes(pid: int, *fields: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(int(re.findall(rf"{field}:\s*(\d+)", status)[0]) << 10 for field in fields)


def uploads_keep_to_the_limit_on_host_memory(program: str, target: Target) -> str:
    command = [program, "upload_in_many_streams"]
    with (
        own_server(target, flags=["--max-host-memory", "16M"]) as (server, target),
        target.start(command, [], {}) as client,
    ):
        pid = wait_until_holding(client, target)
        worker = only_worker(server)
        before = status_bytes(worker, "VmRSS")
        os.kill(pid, signal.SIGUSR1)
        if not eventually(lambda: client.output().count("holding") == 2, target.timeout_s):
            raise Failed(client.output())
        # Beside the limit there are the link's buffers, the uploads that wait, and 32 MiB of simulated device memory.
        expect_between("growth of the worker's peak", status_bytes(worker, "VmHWM") - before, 0, 256 * MIB)
        eventually(lambda: status_bytes(worker, "VmRSS") - before <= 128 * MIB, 10)
        expect_between("growth of the idle worker", status_bytes(worker, "VmRSS") - before, 0, 128 * MIB)
        os.kill(pid, signal.SIGUSR1)
        expect(f"the client's status, after {client.output()!r}", client.wait(target.timeout_s), 0)
    return ""


def graphs_give_their_buffers_back(program: str, target: Target) -> str:
    with own_server(target, flags=["--max-host-memory", "24M"]) as (_, target):
        return checked_output(target, [program, "graphs_with_pageable_copies"], [], {})


def reaching_a_limit_fails_the_call_and_spoils_nothing(program: str, target: Target) -> str:
    on_host = {"OUTBOARD_MANAGED_MEMORY": "host"}
    with own_server(target, flags=["--max-host-memory", "64M", "--max-handles", "1000"]) as (_, target):
        for helper, option in ("handles", "--max-handles"), ("host_memory", "--max-host-memory"):
            output = checked_output(target, [program, f"outlive_the_limit_on_{helper}"], [], on_host)
            expect(f"lines that name {option}", output.count(option), 1)
    return ""


def program_stopped_inside_a_graph_is_swapped_out(program: str, target: Target) -> str:
    # Two programs of this size do not fit together. A real card also has to hold their contexts.
    card, size = ("8G", "5000") if target.way == "gpu" else ("256M", "160")
    with (
        own_server(target, flags=["--gpu-memory", card]) as (_, target),
        target.start([program, "stop_inside_a_graph", size], [], {}) as stopped,
    ):
        pid = wait_until_holding(stopped, target)
        checked_output(target, [program, "use_memory", size], [], {})
        os.kill(pid, signal.SIGCONT)
        expect(f"the stopped program's status, after {stopped.output()!r}", stopped.wait(target.timeout_s), 0)
    return ""
