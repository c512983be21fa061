"""Cases about Outboard itself, which look at a client and its server from outside.

Their clients are the helpers in tests/cuda/product.cu.
"""

import json
import os
import re
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .cases import Case, Failed, checked_output
from .processes import Process, eventually
from .targets import Server, Target, serve
from .toolkits import run_tool

RELEASE_S = 30


def cases(program: Path) -> list[Case]:
    checks = [
        step_costs_one_round_trip,
        polling_and_local_calls_cost_no_round_trip,
        counts_outlive_a_process_that_runs_no_exit_handlers,
        trace_shows_calls_on_both_sides,
        killed_client_gives_memory_back,
        killed_client_gives_memory_back_despite_its_children,
        limit_holds_in_an_emptied_environment,
        written_library_works_and_explains_bad_addresses,
        lost_worker_is_an_error_with_one_line,
        runtime_newer_than_the_driver_is_explained,
    ]
    tags = frozenset({"outboard"})
    return [Case(f"product.{check.__name__}", partial(check, str(program)), tags) for check in checks]


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise Failed(f"{what}: expected {expected}, got {actual}")


@contextmanager
def own_server(
    target: Target, env: dict[str, str] | None = None, flags: Sequence[str] = ()
) -> Iterator[tuple[Server, Target]]:
    """A server like the target's that no other case uses."""
    assert target.server
    with serve(target.server.outboard, target.way, env, flags) as server:
        yield server, replace(target, server=server, address=server.address(target.link))


def extra_round_trips(program: str, target: Target, helper: str, few: int, many: int) -> int:
    """How many more round trips `helper` makes in `many` steps than in `few`."""

    def round_trips(steps: int) -> int:
        output = checked_output(target, [program, helper, str(steps)], ["--stats"], {})
        if not (found := re.search(r"round_trips=(\d+)", output)):
            raise Failed(f"--stats printed no count of round trips:\n{output}")
        return int(found[1])

    # The first run fills the caches of code and of remembered answers, so that the other two start alike.
    round_trips(few)
    return round_trips(many) - round_trips(few)


def step_costs_one_round_trip(program: str, target: Target) -> str:
    with own_server(target) as (_, target):
        expect("round trips of 10 more steps", extra_round_trips(program, target, "steps", 3, 13), 10)
    return ""


def counts_outlive_a_process_that_runs_no_exit_handlers(program: str, target: Target) -> str:
    output = checked_output(target, [program, "ends_abruptly"], ["--stats"], {})
    counts = "".join(rf" {name}=[1-9]\d*" for name in ("calls", "round_trips", "sent_bytes", "received_bytes"))
    if not re.search(f"processes=1{counts}", output) or "call=cuMemcpyDtoH_v2 count=1 " not in output:
        raise Failed(f"expected the process's counts, got:\n{output}")
    return ""


def polling_and_local_calls_cost_no_round_trip(program: str, target: Target) -> str:
    with own_server(target) as (_, target):
        expect("round trips of 20 more steps", extra_round_trips(program, target, "polled_steps", 3, 23), 0)
    return ""


def trace_shows_calls_on_both_sides(program: str, target: Target) -> str:
    trace = {"OUTBOARD_LOG": "trace"}
    with own_server(target, trace) as (server, target):
        client_log = checked_output(target, [program, "steps", "1"], [], trace)
        for call in "Launch", "Memset":
            named = re.compile(call, re.IGNORECASE).search
            expect(f"the client's trace names {call}", bool(named(client_log)), True)
            logged = eventually(partial(lambda named: named(server.process.output()), named), 10)
            expect(f"the server's trace names {call}", logged, True)
        if token := re.match(r"outboard://([^@]+)@", target.address):
            expect("a trace holds the token", token[1] in client_log + server.process.output(), False)
        quiet = checked_output(target, [program, "steps", "1"], [], {"OUTBOARD_LOG": ""})
        expect("output without OUTBOARD_LOG", quiet, "")
    return ""


def killed_client_gives_memory_back(program: str, target: Target) -> str:
    return kill_holder(target, [program, "hold"])


def killed_client_gives_memory_back_despite_its_children(program: str, target: Target) -> str:
    """A forked child and an executed program outlive the client, and must not keep its connection open."""
    return kill_holder(target, [program, "hold", "with-children"])


def kill_holder(target: Target, command: list[str]) -> str:
    held_bytes = 256 << 20
    with own_server(target) as (server, target), target.start(command, [], {}) as client:
        pid = wait_until_holding(client, target)
        if not eventually(lambda: bytes_in_use(server) >= held_bytes, RELEASE_S):
            raise Failed(f"the client holds {held_bytes} bytes, but the server counts {bytes_in_use(server)}")
        worker = Path(f"/proc/{only_worker(server)}")
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: bytes_in_use(server) == 0 and not worker.exists(), RELEASE_S)
        expect("the worker, which has the memory, is alive", worker.exists(), False)
        expect("bytes in use after the kill", bytes_in_use(server), 0)
        return checked_output(target, [command[0], "steps", "1"], [], {})


def wait_until_holding(client: Process, target: Target) -> int:
    eventually(lambda: "holding" in client.output() or client.wait(0) is not None, target.timeout_s)
    if not (found := re.search(r"^(\d+) holding", client.output(), re.MULTILINE)):
        raise Failed(f"the client did not get its memory:\n{client.output()}")
    return int(found[1])


def ask(server: Server, command: str) -> Any:
    return json.loads(run_tool([server.outboard, command, "--json", "--server", server.address("unix")], server.env))


def first_of_each(target: Target) -> dict[str, str]:
    """Chooses the first GPU from each of two addresses, whose servers are like the target's."""
    assert target.server
    return {"CUDA_VISIBLE_DEVICES": f"0,{len(ask(target.server, 'gpus')['gpus'])}"}


def only_worker(server: Server) -> int:
    sessions = ask(server, "ps")["sessions"]
    expect("sessions", len(sessions), 1)
    return int(sessions[0]["worker_pid"])


def bytes_in_use(server: Server) -> int:
    return sum(int(gpu["used_bytes"]) for gpu in ask(server, "gpus")["gpus"])


def limit_holds_in_an_emptied_environment(program: str, target: Target) -> str:
    """Limits belong to tokens, so this case uses a token's address whichever link the target has."""
    with own_server(target) as (server, target):
        target = replace(target, address=server.create_token("limited", "--memory", "1GiB"))
        return checked_output(target, [program, "limited", str(1 << 30)], [], {})


def written_library_works_and_explains_bad_addresses(program: str, target: Target) -> str:
    """Without `outboard run`, which checks the address first, the library has to explain by itself."""
    assert target.server
    folder = target.server.state_dir.with_name(f"lib-{target.link}")
    run_tool([target.server.outboard, "lib", folder], target.server.env)
    env = target.server.env | {"LD_LIBRARY_PATH": str(folder), "OUTBOARD_LOG": ""}

    def run(address: str, *helper: str) -> str:
        command = [*target.prefix, program, *helper]
        return checked_output(Target("native", target.timeout_s), command, [], env | {"OUTBOARD_SERVER": address})

    run(target.address, "steps", "1")
    # A port that is bound and does not listen refuses connections, and nobody else can take it.
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        for address, named in bad_addresses(target.address, dead.getsockname()[1]):
            said = run(address, "cannot_start")
            if said.count("\n") != 1 or named not in said:
                raise Failed(f"expected one line that names {named}, got:\n{said}")
            if token := re.match(r"outboard://([^@]+)@", address):
                expect("the line holds the token", token[1] in said, False)
    return ""


def bad_addresses(good: str, dead_port: int) -> list[tuple[str, str]]:
    """Addresses that differ from `good` in one part, each with what the complaint must name."""
    if not (parts := re.fullmatch(r"outboard://(.+)@(.+)/(.+)", good)):
        return [(f"{good}.absent", ".absent"), ("unix", "malformed")]
    token, place, fingerprint = parts.groups()

    def altered(text: str) -> str:
        return text[:-3] + ("a" if text[-3] != "a" else "b") + text[-2:]

    return [
        (f"outboard://{token}@127.0.0.1:{dead_port}/{fingerprint}", f"127.0.0.1:{dead_port}"),
        (f"outboard://{altered(token)}@{place}/{fingerprint}", "token"),
        (f"outboard://{token}@{place}/{altered(fingerprint)}", "fingerprint"),
        (f"outboard://{token}@", "malformed"),
    ]


def lost_worker_is_an_error_with_one_line(program: str, target: Target) -> str:
    with own_server(target) as (server, target), target.start([program, "outlive_worker"], [], {}) as client:
        wait_until_holding(client, target)
        os.kill(only_worker(server), signal.SIGKILL)
        expect("the client's exit status", client.wait(RELEASE_S), 0)
        expect(f"lines of complaint in {client.output()!r}", client.output().count("\n") - 1, 1)
        return checked_output(target, [program, "steps", "1"], [], {})


def runtime_newer_than_the_driver_is_explained(program: str, target: Target) -> str:
    """Only the simulator can play an older driver, so this case uses it whichever way the target has."""
    with own_server(replace(target, way="sim"), {"OUTBOARD_SIM_DRIVER_VERSION": "12080"}) as (_, target):
        said = checked_output(target, [program, "too_new"], [], {"OUTBOARD_LOG": ""})
    if said.count("\n") != 1 or "12.8" not in said or "CUDA 13" not in said:
        raise Failed(f"expected one line with the driver's version, 12.8, and the runtime's, got:\n{said}")
    return ""
