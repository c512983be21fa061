"""The cases of `deploy/images` and `outboard cdi`, with Podman as the engine."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from . import cluster_images as images
from .cluster import NODE_ADDRESS, SCRATCH, Cluster, wait_for
from .cluster_images import BASE, CLIENT, MUSL, OLD_GLIBC, SERVER, Podman
from .processes import Process

FOLDER = SCRATCH / "containers"
STATE = f"--state-dir={FOLDER}/state"
CANNOT_LOAD = "outboard: this image's C library cannot load the client"
fetch = images.fetch


@dataclass(frozen=True)
class Machine:
    """Has Podman, a server of two GPUs in its state folder, and a server of one GPU in the server image."""

    podman: Podman
    program: Path
    # A tenant's address of the second.
    address: str

    def outboard(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        # What containers mount must be readable whatever the umask is.
        command, env = [str(self.program), *arguments], {"HOME": str(FOLDER)}
        return subprocess.run(command, env=env, text=True, capture_output=True, timeout=120, umask=0o077)

    def ok(self, *arguments: str) -> str:
        done = self.outboard(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def listed(self, what: str, *target: str) -> list[dict[str, Any]]:
        command = "ps" if what == "sessions" else what
        return list(json.loads(self.ok(command, "--json", *target))[what])

    def on(self, devices: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self.podman.run(
            "run", "--rm", *(f"--device=outboard.dev/gpu={it}" for it in devices.split()), *arguments
        )

    def build(self, base: str, tag: str) -> subprocess.CompletedProcess[str]:
        """Builds an image of `base` and the manual's lines for any Dockerfile."""
        blocks = re.findall(r"```dockerfile\n(.*?)```", (images.ROOT / "docs/containers.md").read_text(), re.DOTALL)
        (lines,) = (block for block in blocks if "register" in block)
        (context := FOLDER / tag).mkdir()
        (context / "Dockerfile").write_text(f"FROM {base}\n{lines.replace('outboard/client', CLIENT)}")
        return self.podman.run("build", "--tag", tag, context)


def uuids_seen(output: str) -> list[str]:
    return re.findall(r"\b([0-9a-f]{32})/", output)


def uuids_listed(gpus: list[dict[str, Any]]) -> list[str]:
    return [gpu["uuid"][4:].replace("-", "") for gpu in gpus]


def the_client_image_computes_on_the_server_image(machine: Machine) -> None:
    script = "probe 7 && nvidia-smi -L && cat /usr/share/doc/outboard/NOTICE"
    options = ["--rm", "--user=1000", f"--env=OUTBOARD_SERVER={machine.address}"]
    result, gpu, notice = machine.podman.ok("run", *options, CLIENT, "sh", "-c", script).splitlines()
    assert (result, notice) == ("900 1 49", "a notice") and "Simulated GPU" in gpu, (result, gpu, notice)
    (config,) = (image["Config"] for image in json.loads(machine.podman.ok("inspect", SERVER)))
    assert {"NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=compute,utility"} <= set(config["Env"])
    alone = machine.podman.run("run", "--rm", "--network=none", SERVER)
    assert alone.returncode == 1 and "no usable GPU" in alone.stderr, alone


def the_manuals_lines_add_the_library_to_any_image(machine: Machine) -> None:
    built = machine.build(BASE, "bare")
    assert built.returncode == 0, built.stderr
    options = ["--rm", f"--env=OUTBOARD_SERVER={machine.address}", "--env=LD_LIBRARY_PATH=/app"]
    assert machine.podman.ok("run", *options, "bare", "probe", "5") == "900 1 25\n"


def a_base_that_cannot_load_the_client_stops_the_build(machine: Machine) -> None:
    for name, base in ("musl", MUSL), ("old", OLD_GLIBC):
        built = machine.build(base, name)
        assert built.returncode != 0 and CANNOT_LOAD in built.stdout + built.stderr, built
    built = machine.podman.build_outboard(MUSL, "localhost/never")
    assert built.returncode != 0 and "\noutboard: the base image's C library cannot run" in built.stderr, built


def cdi_devices_give_an_unmodified_image_the_gpus_they_name(machine: Machine) -> None:
    pool = f"--server=unix:{FOLDER}/state/outboard.sock,{machine.address}"
    table, gpus = machine.ok("cdi", pool), uuids_listed(machine.listed("gpus", pool))
    assert re.findall(r"outboard.dev/gpu=(\w+)", table) == ["any", "all", "0", "1", "2"], table
    assert "outboard://" not in Path("/etc/cdi/outboard.json").read_text()
    plugin = machine.on("0", BASE, "grep", "-c", "ncclNetPlugin_v6", "/usr/lib/libnccl-net-outboard.so")
    assert plugin.returncode == 0, plugin
    assert os.stat("/var/lib/outboard-cdi/private").st_mode & 0o777 == 0o700
    for devices, expected in ("all", gpus), ("1", gpus[1:2]), ("0 1", gpus[:2]), ("0 2", gpus[::2]):
        done = machine.on(devices, BASE, "puppet", "ids", "check")
        assert uuids_seen(done.stdout) == expected and done.stdout.count("ok\n") == 3, done
    for device, expected in ("1", gpus[1:2]), ("2", gpus[2:]):
        done = machine.on(device, "--user=1000", BASE, "outboard", "gpus", "--json")
        assert uuids_listed(json.loads(done.stdout)["gpus"]) == expected, done
    options = ["--user=1000", "--read-only", "--env=LD_LIBRARY_PATH=/app"]
    done = machine.on("any", *options, BASE, "sh", "-c", "probe 6 && nvidia-smi -L && ls /dev/nvidiactl")
    assert re.fullmatch(r"900 1 36\nGPU 0: Simulated GPU.*\n/dev/nvidiactl\n", done.stdout), done
    assert machine.podman.run("run", "--rm", BASE, "probe").returncode == 3


def a_container_is_a_tenant_over_shared_memory_and_its_removal_frees_its_memory(machine: Machine) -> None:
    def held() -> list[tuple[str, str, bool]]:
        sessions = machine.listed("sessions", STATE)
        return [(it["tenant"], it["link"], it["gpus"][0]["used_bytes"] >= 64 << 20) for it in sessions]

    machine.ok("cdi", STATE)
    # With no network it can only have come by the socket.
    options = ["--detach", "--name=holder", "--network=none", "--device=outboard.dev/gpu=0"]
    machine.podman.ok("run", *options, BASE, "sh", "-c", "(echo hold=64; sleep 600) | puppet")
    wait_for("it holds its memory", lambda: held() == [("containers", "shared-memory", True)])
    machine.ok("cdi", STATE)
    assert "puppet" in machine.podman.ok("exec", "holder", "outboard", "ps")
    stop = machine.podman.run("exec", "holder", "outboard", "stop", "--server=unix:/.outboard/guests/outboard.sock")
    assert stop.returncode == 1 and "only an operator" in stop.stderr, stop
    machine.podman.ok("rm", "--force", "--time=0", "holder")
    wait_for("its memory is free", lambda: [gpu["used_bytes"] for gpu in machine.listed("gpus", STATE)] == [0, 0])


def an_image_that_cannot_load_the_client_says_so(machine: Machine) -> None:
    machine.ok("cdi", STATE)
    for image in MUSL, OLD_GLIBC:
        done = machine.on("any", image, "sh", "-c", "puppet check; nvidia-smi")
        assert done.stdout == "error 34\n" and done.returncode == 1, done
        assert [line.startswith(CANNOT_LOAD) for line in done.stderr.splitlines()] == [True, True], done


CASES = [
    the_client_image_computes_on_the_server_image,
    the_manuals_lines_add_the_library_to_any_image,
    a_base_that_cannot_load_the_client_stops_the_build,
    cdi_devices_give_an_unmodified_image_the_gpus_they_name,
    a_container_is_a_tenant_over_shared_memory_and_its_removal_frees_its_memory,
    an_image_that_cannot_load_the_client_says_so,
]


@contextmanager
def cases(cluster: Cluster, outboard: Path) -> Iterator[dict[str, Callable[[], None]]]:
    FOLDER.mkdir()
    podman, program = images.build(cluster, outboard), images.FOLDER / "outboard"
    with Process([str(program), "serve", "--simulate=2", "--listen=127.0.0.1:0", STATE], cluster.env) as server:
        podman.ok("run", "--detach", "--name=server", SERVER, "serve", f"--listen={NODE_ADDRESS}:7462", "--simulate=1")
        wait_for("both listen", lambda: "Listening" in server.output() and "Listening" in podman.ok("logs", "server"))
        machine = Machine(podman, program, podman.ok("exec", "server", "outboard", "token", "create", "ada").strip())
        yield {case.__name__: partial(case, machine) for case in CASES}
        podman.ok("rm", "--all", "--force", "--time=0")
