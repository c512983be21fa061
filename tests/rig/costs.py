"""The counts behind Outboard's speed: round trips, bytes, memory and CPU time. Clients are in tests/cuda/costs.cu."""

import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from .cases import Case, Failed, checked_output
from .processes import eventually
from .product import RELEASE_S, ask, expect, extra_round_trips, only_worker, own_server, wait_until_holding
from .targets import Server, Target

MIB = 1 << 20


def cases(program: Path) -> list[Case]:
    checks = [
        warm_start_costs_three_round_trips,
        waits_for_small_pinned_uploads_cost_no_round_trip,
        weights_cross_the_network_once,
        damaged_caches_cost_only_time,
        data_that_never_repeats_is_not_kept,
        only_a_slow_link_compresses,
        queues_are_bounded_and_an_idle_session_uses_no_cpu,
    ]
    return [Case(f"costs.{check.__name__}", partial(check, str(program)), frozenset({"outboard"})) for check in checks]


def counts(server: Server, target: Target, *command: str) -> dict[str, int]:
    """Runs a client, which checks its own data, and waits until its worker has written its cache and gone."""
    output = checked_output(target, list(command), ["--stats"], {})
    eventually(lambda: not ask(server, "ps")["sessions"], RELEASE_S)
    return {name: int(value) for name, value in re.findall(r"(round_trips|sent_bytes)=(\d+)", output)}


def bytes_both_ways(output: str) -> int:
    """All that the clients have sent and received, by the lines of `--stats` in their output."""
    return sum(map(int, re.findall(r"(?:sent|received)_bytes=(\d+)", output)))


def expect_between(what: str, actual: float, least: float, most: float) -> None:
    if not least <= actual <= most:
        raise Failed(f"{what}: expected {least:,.0f} to {most:,.0f}, got {actual:,.0f}")


@contextmanager
def over_the_network(target: Target) -> Iterator[tuple[Server, Target]]:
    """Bytes are saved only there, so such a case takes TLS whichever link the target has."""
    with own_server(replace(target, link="tls", timeout_s=3 * target.timeout_s)) as pair:
        yield pair


def warm_start_costs_three_round_trips(program: str, target: Target) -> str:
    """The greeting, the context and the result. Loading code and finding kernels cost none the second time."""
    steps = [str(Path(program).with_name("product")), "steps", "1"]
    with own_server(target) as (server, target):
        expect_between("round trips of a first run", counts(server, target, *steps)["round_trips"], 5, 8)
        expect("round trips of a second run", counts(server, target, *steps)["round_trips"], 3)
    with own_server(replace(target, way="sim"), {"OUTBOARD_SIM_DRIVER_VERSION": "13010"}) as (other, elsewhere):
        # The same folder of answers, and another driver.
        elsewhere = replace(elsewhere, server=replace(other, env=server.env))
        expect_between("round trips on another driver", counts(other, elsewhere, *steps)["round_trips"], 5, 8)
    return ""


def waits_for_small_pinned_uploads_cost_no_round_trip(program: str, target: Target) -> str:
    with own_server(target) as (_, target):
        expect("round trips of 10 more steps", extra_round_trips(program, target, "pinned_inputs", 3, 13), 10)
    return ""


def weights_cross_the_network_once(program: str, target: Target) -> str:
    # The simulator's tests run unoptimised builds, so they take an eighth of the model.
    divisor = 1 if target.way == "gpu" else 8
    load, model_bytes = [program, "load_model", str(divisor)], 1728 * MIB // divisor
    with over_the_network(target) as (server, target):
        whole = counts(server, target, *load)["sent_bytes"]
        expect_between("bytes of a first load", whole, model_bytes, model_bytes + 4 * MIB)
        expect_between("bytes of a second load", counts(server, target, *load)["sent_bytes"], 0, whole / 100)
        stranger = replace(target, address=server.create_token("stranger"))
        expect("bytes of another tenant's first load", counts(server, stranger, *load)["sent_bytes"], whole)
    return ""


def damaged_caches_cost_only_time(program: str, target: Target) -> str:
    load = [program, "load_model", "64"]
    with over_the_network(target) as (server, target):
        whole = counts(server, target, *load)["sent_bytes"]
        [pieces] = (server.state_dir / "caches").iterdir()
        for cache, step in (pieces, 100_003), (Path(server.env["XDG_CACHE_HOME"], "outboard/answers"), 7):
            # Past the table of entries, so that every value is still offered.
            content, values = bytearray(cache.read_bytes()), slice(1_572_928, None, step)
            content[values] = bytes(byte ^ 0xFF for byte in content[values])
            cache.write_bytes(content)
        expect_between("bytes after the damage", counts(server, target, *load)["sent_bytes"], 0.9 * whole, 1.1 * whole)
        expect_between("bytes once it has healed", counts(server, target, *load)["sent_bytes"], 0, whole / 100)
    return ""


def data_that_never_repeats_is_not_kept(program: str, target: Target) -> str:
    with over_the_network(target) as (server, target):
        counts(server, target, program, "stream_batches", "20")
        [pieces] = (server.state_dir / "caches").iterdir()
        expect_between(
            "bytes kept of 80 MiB, of which 4 went to new addresses", pieces.stat().st_size, 4 * MIB, 7 * MIB
        )
    return ""


@contextmanager
def slow_relay(port: int, bytes_per_second: float) -> Iterator[int]:
    """All its connections share one rate."""
    wire = threading.Lock()

    def carry(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(MIB):
                with wire:
                    time.sleep(len(data) / bytes_per_second)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept(listener: socket.socket) -> None:
        with suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", port))
                for ends in (near, far), (far, near):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def only_a_slow_link_compresses(program: str, target: Target) -> str:
    with over_the_network(target) as (server, target):
        port = int(re.findall(r":(\d+)/", target.address)[0])
        with slow_relay(port, 30e6) as front:
            slow = replace(target, address=target.address.replace(f":{port}/", f":{front}/"))
            sparse = counts(server, slow, program, "stream_batches", "100", "sparse")["sent_bytes"]
            noise = counts(server, slow, program, "stream_batches", "16")["sent_bytes"]
    # The first 32 MiB only fill the link's buffer.
    expect_between("bytes sent of 400 MiB of zeros", sparse, 32 * MIB, 250 * MIB)
    expect_between("bytes sent of 64 MiB of noise", noise, 64 * MIB, 65 * MIB)
    return ""


def queues_are_bounded_and_an_idle_session_uses_no_cpu(program: str, target: Target) -> str:
    def ticks(pid: int) -> int:
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return int(user) + int(system)

    # A real GPU gets ten million launches and 16 GiB. Unbounded, even the simulator's share would take a gigabyte.
    amounts = ["10000000", "1024"] if target.way == "gpu" else ["100000", "64"]
    patient = replace(target, timeout_s=4 * target.timeout_s)
    with own_server(patient) as (server, target), target.start([program, "flood", *amounts], [], {}) as client:
        pids = {"client": wait_until_holding(client, target), "worker": only_worker(server)}
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pids['worker']}/status").read_text())[0]) << 10
        expect_between("the worker's peak memory", peak, 0, 600 * MIB)
        before = {name: ticks(pid) for name, pid in pids.items()}
        time.sleep(2)
        for name, pid in pids.items():
            expect_between(f"hundredths of a second that the idle {name} ran", ticks(pid) - before[name], 0, 3)
    return ""
