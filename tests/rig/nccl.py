"""Two ranks of NVIDIA's NCCL over each of its transports. Their program is tests/cuda/nccl.cu.

A GPU runs NCCL's kernels, and the sums are checked. The simulator cannot, so there the cases show only that the ranks
connect in the way expected, or are refused. nccl_plugin.py checks the data of the plugin on the simulator too.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from .cases import Case, Failed, Skipped, checked_output
from .product import first_of_each
from .targets import Target, serve
from .toolkits import cached, run_tool

WHEEL = "nvidia-nccl-cu13==2.32.7"
IN_WHEEL = "nvidia/nccl/lib/libnccl.so.2"
SETTINGS = {"NCCL_DEBUG": "INFO", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_MULTI_RANK_GPU_ENABLE": "1"}
REFUSAL = "outboard: NCCL cannot connect these ranks: "
LOST = "outboard: a connection of NCCL's between two servers has failed: the other end has closed it"
# What NCCL says where the machine itself lacks something, and why the case is then skipped.
LACKS = {
    "Duplicate GPU detected": "there is one GPU, and this NCCL does not let ranks share it",
    "failed to extend /dev/shm/nccl-": "/dev/shm is too small for NCCL; start a container with --shm-size 1g",
}


def cases(program: Path) -> list[Case]:
    checks = [
        peer_access,
        host_memory,
        network_transport,
        socket_transport,
        two_servers,
        lost_rank_is_nccls_error,
        shared_file_is_refused,
        memory_of_two_servers_is_refused,
    ]
    return [Case(f"nccl.{check.__name__}", partial(check, str(program)), frozenset({"outboard"})) for check in checks]


@cache
def library() -> Path:
    """The one that OUTBOARD_NCCL names, else one that pip has installed, else a fetched one."""
    if named := os.environ.get("OUTBOARD_NCCL"):
        return Path(named).resolve()
    if installed := [Path(folder, IN_WHEEL) for folder in sys.path if Path(folder, IN_WHEEL).exists()]:
        return installed[0]

    def install(folder: Path) -> None:
        run_tool([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, WHEEL])

    return cached(WHEEL.replace("==", "-"), install) / IN_WHEEL


@contextmanager
def own_servers(target: Target, count: int = 1) -> Iterator[Target]:
    assert target.server
    flags = ["--skip-unknown-kernels"] if target.way == "sim" else []
    with ExitStack() as stack:
        servers = [stack.enter_context(serve(target.server.outboard, target.way, flags=flags)) for _ in range(count)]
        yield replace(target, server=servers[0], address=",".join(server.address(target.link) for server in servers))


def reached_twice(target: Target) -> list[str]:
    """Goes before a program, which then has two sessions on the first card, and no peer access between them.

    `run` would count the server once, so the devices are named here. One card is then enough for two ranks.
    """
    alias = target.address.replace("127.0.0.1", "localhost").replace("/server/", "/server/../server/")
    devices = [re.sub(r"^outboard://.*@(.*)/.*", r"\1", address) + "#0" for address in (target.address, alias)]
    pool = [f"OUTBOARD_SERVER={target.address},{alias}", f"OUTBOARD_DEVICES={','.join(devices)}"]
    return ["env", *pool, "CUDA_VISIBLE_DEVICES=0,1", "NCCL_P2P_DISABLE=1"]


def network_of(target: Target) -> str:
    return "via NET/Outboard" if target.link == "tls" else "via NET/Socket"


def skip_if_lacking(said: str) -> None:
    for sign, reason in LACKS.items():
        if sign in said:
            raise Skipped(reason)


def run_ranks(command: list[str], target: Target, modes: str, env: dict[str, str], wanted: str, lines: int) -> str:
    """The ranks' output must hold `wanted`, and that many lines of Outboard's."""
    modes += " unchecked" if target.way == "sim" else ""
    try:
        said = checked_output(target, [*command, "ranks", str(library()), modes], ["--gpus", "all"], SETTINGS | env)
    except Failed as failure:
        skip_if_lacking(str(failure))
        raise Failed("\n".join(line for line in str(failure).splitlines() if "NCCL INFO" not in line)) from None
    skip_if_lacking(said)
    # NCCL's own log has the plugin's name, which is also "outboard".
    ours = re.findall("outboard: .*", re.sub(".*NCCL INFO.*", "", said))
    telling = "\n".join([*sorted(set(re.findall(r"via (?:P2P|SHM|NET)\S*", said))), *ours])
    if wanted not in said or len(ours) != lines:
        raise Failed(f"expected {wanted!r}, and {lines} lines of Outboard's, in:\n{telling}")
    return telling


def peer_access(program: str, target: Target) -> str:
    # How far apart NCCL lets two GPUs be for peer access depends on the make of this machine's CPU.
    env = {"NCCL_P2P_LEVEL": "SYS"}
    with own_servers(target) as target:
        return run_ranks([program], target, "", env, "via P2P", 0)


def host_memory(program: str, target: Target) -> str:
    with own_servers(target) as target:
        return run_ranks([*reached_twice(target), program], target, "narrow", {}, "via SHM", 0)


def network_transport(program: str, target: Target) -> str:
    with own_servers(target) as target:
        return run_ranks([program], target, "apart", {}, network_of(target), 0)


def socket_transport(program: str, target: Target) -> str:
    """Over TLS, the data then passes through the ranks' processes."""
    with own_servers(target) as target:
        return run_ranks([program], target, "apart", {"NCCL_NET_PLUGIN": "none"}, "via NET/Socket", 0)


def two_servers(program: str, target: Target) -> str:
    with own_servers(target, 2) as target:
        return run_ranks([program], target, "", first_of_each(target), network_of(target), 0)


def lost_rank_is_nccls_error(program: str, target: Target) -> str:
    env = first_of_each(target) | {"NCCL_NET_PLUGIN": "outboard"}
    with own_servers(target, 2) as target:
        return run_ranks([program], target, "lost", env, LOST, 1)


def shared_file_is_refused(program: str, target: Target) -> str:
    env = {"NCCL_CUMEM_HOST_ENABLE": "0"}
    with own_servers(target) as target:
        command = [*reached_twice(target), program]
        return run_ranks(command, target, "refused", env, f"{REFUSAL}their GPUs have no peer access", 2)


def memory_of_two_servers_is_refused(program: str, target: Target) -> str:
    env = first_of_each(target) | {"NCCL_SHM_DISABLE": "0", "NCCL_P2P_DISABLE": "1"}
    with own_servers(target, 2) as target:
        return run_ranks([program], target, "refused", env, f"{REFUSAL}they would share memory", 2)
