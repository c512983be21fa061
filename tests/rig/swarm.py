"""The cases of deploy/swarm and `outboard hostfile`: a real Swarm and real Compose, with simulated GPUs."""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from . import TESTS_DIR, docker_profile
from .cluster import SCRATCH, Cluster, wait_for
from .processes import Process
from .swarm_engine import BASE_IMAGE, DEPLOY, Engine, engine, fetch_base, fetch_kokkos
from .toolkits import run_tool

FOLDER = SCRATCH / "swarm"
OUTBOARD = FOLDER / "outboard"
# Not root, and unknown to the image.
OWNER = 4321
STEP_S = 1500


def fetch() -> None:
    fetch_base()
    fetch_kokkos()


def attempt(engine: Engine, *command: str | Path) -> subprocess.CompletedProcess[str]:
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(command, env=engine.env, cwd=FOLDER, timeout=STEP_S, **pipes)


def succeeds(engine: Engine, *command: str | Path) -> str:
    done = attempt(engine, *command)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def fails(engine: Engine, saying: str, *command: str | Path) -> None:
    done = attempt(engine, *command)
    assert done.returncode != 0 and saying in done.stderr, f"{command} gave {done.returncode}:\n{done.stderr}"


@dataclass(frozen=True)
class Deployment:
    engine: Engine
    name: str

    @property
    def shared(self) -> Path:
        return FOLDER / f"shared by {self.name}"

    @property
    def state(self) -> Path:
        return Path(self.engine.env["HOME"], ".local/state/outboard-clusters", self.name)

    def command(self, verb: str, *arguments: str) -> list[str]:
        return [str(DEPLOY / "cluster"), verb, "--name", self.name, *arguments]

    def up_command(self, options: str) -> list[str]:
        return self.command("up", "--base", BASE_IMAGE, "--outboard", str(OUTBOARD), *options.split())

    def cluster(self, verb: str, *arguments: str) -> str:
        return succeeds(self.engine, *self.command(verb, *arguments))

    def up(self, options: str, owner: int) -> None:
        shutil.copytree(TESTS_DIR.parent / "examples", self.shared)
        shutil.copy(TESTS_DIR.parent / "crates/cli/tests/commands/puppet.c", self.shared)
        run_tool(["chown", "-R", f"{owner}:{owner}", self.shared])
        command = self.up_command(options)
        succeeds(self.engine, *command[:2], "--shared", self.shared, *command[2:])

    def run(self, script: str) -> str:
        return self.cluster("run", "sh", "-ec", script)

    def build(self, *examples: str) -> None:
        for example in examples:
            self.run(f"cd mpi; outboard build {example}.cu -- -ccbin mpicxx -Xcompiler -fopenmp")

    def check_heat(self, ranks: int, prefix: str = "outboard run --") -> None:
        out = self.run(f"OMP_NUM_THREADS=2 mpirun -x OMP_NUM_THREADS {prefix} mpi/heat 16 3 5")
        expected = f"{ranks} ranks of 2 threads, {3 * ranks} x 16 cells, 5 steps, digest {digest(3 * ranks, 16, 5):x}\n"
        assert out == f"{expected}Every cell matches the CPU's\n", out

    def ask(self, listing: str, field: str) -> list[dict[str, Any]]:
        return list(json.loads(self.cluster("run", "outboard", listing, "--json"))[field])

    def take_down(self) -> None:
        self.cluster("down")
        self.is_gone()
        assert (self.shared / "mpi/heat.cu").exists()

    def is_gone(self) -> None:
        kinds = [["ps", "--all", "--format={{.Names}}"], ["network", "ls"]]
        if "true" in self.engine.docker("info", "--format={{.Swarm.ControlAvailable}}"):
            kinds += [["service", "ls"], ["secret", "ls"]]
        left = "".join(self.engine.docker(*kind) for kind in kinds)
        assert self.name not in left and not self.state.exists(), left


def digest(rows: int, columns: int, steps: int) -> int:
    """What examples/mpi/heat.cu must print, from the whole torus at once."""
    mixed = (cell * 2654435761 % 2**32 for cell in range(rows * columns))
    heat = [(bits ^ bits >> 15) * 2246822519 % 2**32 >> 8 for bits in mixed]
    for _ in range(steps):
        before, heat = heat, []
        for row, column in (divmod(cell, columns) for cell in range(rows * columns)):
            here = before[row * columns + column]
            around = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
            heat.append(here + sum(int((before[y % rows * columns + x % columns] - here) / 8) for y, x in around))
    return sum(place * value for place, value in enumerate(heat, 1)) % 2**64


class Site:
    """The engine, and one stack on it that the cases share."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @cached_property
    def swarm(self) -> Engine:
        self.engine.start_swarm()
        return self.engine

    @cached_property
    def stack(self) -> Deployment:
        stack = Deployment(self.swarm, "stacked")
        servers = "--gpu-nodes self,self -- --simulate 2 --simulate-arch 8.6 --gpu-memory 512M"
        stack.up(f"--slots 2 --subnet 203.0.113.0/24 --kokkos {fetch_kokkos()} {servers}", OWNER)
        return stack


def host_memory_works_under_the_default_profile(site: Site) -> None:
    docker_profile.check_host_memory(site.engine, OUTBOARD)


def bad_input_starts_nothing_and_a_failed_start_leaves_nothing(site: Site) -> None:
    bad = Deployment(site.engine, "mistaken")
    for options, saying in {
        "": "docker swarm init",
        "--compose --containers 0": "must be a number from 1 up",
        "--compose --slots": "--slots needs a value",
        "--compose --colour": "up does not take --colour",
        "--compose --name Big": "small letters",
        "--compose --registry elsewhere": "are for Swarm",
        "--compose --kokkos absent.tar": "there is no archive absent.tar",
        "--compose --outboard absent": "cannot find absent",
    }.items():
        fails(site.engine, saying, *bad.up_command(options))
    for verb in ["scale", "3"], ["run", "true"], ["down"]:
        fails(site.engine, "no cluster mistaken", *bad.command(*verb))
    fails(site.engine, "not a swarm manager", OUTBOARD, "hostfile", "--service", "any")
    assert not (FOLDER / "shared").exists()
    fails(site.engine, "'--colour'", *bad.up_command("--compose --kokkos none --wait 5 -- --simulate 1 --colour"))
    fails(site.swarm, "there is no node elsewhere", *bad.up_command("--gpu-nodes elsewhere"))
    bad.is_gone()


def the_examples_run_over_the_hostfile_before_and_after_scaling(site: Site) -> None:
    stack = site.stack
    stack.build("where", "heat")
    assert (stack.shared / "mpi/heat").stat().st_uid == OWNER
    gpus = [gpu["uuid"] for gpu in stack.ask("gpus", "gpus")]
    assert len(set(gpus)) == 4, gpus
    for containers in 2, 3:
        if containers > 2:
            assert stack.cluster("scale", "3") == "stacked is up: containers=3 slots=2\n"
        hostfile = stack.shared / "hosts"
        succeeds(site.engine, OUTBOARD, "hostfile", "--service", "stacked_compute", "--slots", "2", "-o", hostfile)
        assert re.fullmatch(rf"(203\.0\.113\.\d+ slots=2\n){{{containers}}}", hostfile.read_text()), (
            hostfile.read_text()
        )
        assert stack.run("outboard hostfile --dns tasks.compute --slots 2") == hostfile.read_text()
        out = stack.run("mpirun --hostfile hosts outboard run -- mpi/where")
        hosts, seen = zip(*re.findall(r" on (\S+) has (\S+)", out), strict=True)
        assert Counter(hosts) == {f"compute-{number + 1}": 2 for number in range(containers)}, out
        assert list(seen) == (gpus * 2)[: 2 * containers], out
        stack.check_heat(2 * containers)
    fails(site.engine, "stacked is up already", *stack.up_command(""))


def kokkos_is_built_for_the_pool_and_runs_on_its_gpus(site: Site) -> None:
    assert "#define KOKKOS_ARCH_AMPERE86" in site.stack.run("cat /usr/local/include/KokkosCore_config.h")
    site.stack.run("cd kokkos; cmake -B build; cmake --build build")
    out = site.stack.run("mpirun -np 3 outboard run -- kokkos/build/squares")
    total = sum(number * number for number in range(6001))
    assert f"3 ranks on the back end Cuda: the first 6000 squares add up to {total}, which is right" in out, out


def ranks_are_one_job_and_removed_containers_give_their_memory_back(site: Site) -> None:
    stack = site.stack
    stack.cluster("scale", "2", "--slots", "1")
    stack.run("cc puppet.c -o puppet")
    job = "(echo hold=100; sleep 3600) | outboard run --keep 1s -- ./puppet"
    with Process(stack.command("run", "mpirun", "sh", "-c", job), site.engine.env) as mpirun:
        wait_for("both ranks hold memory", lambda: mpirun.output().count("ok") == 4 or mpirun.wait(0) is not None)
        sessions = stack.ask("ps", "sessions")
        assert len(sessions) == 2 and len({it["process"]["job"] for it in sessions}) == 1, (sessions, mpirun.output())
        assert sorted(gpu["used_bytes"] >= 100 << 20 for gpu in stack.ask("gpus", "gpus")) == [False] * 2 + [True] * 2
        site.engine.docker("rm", "--force", *site.engine.docker("ps", "-q", "--filter=name=stacked_compute").split())
        wait_for("the memory is back", lambda: not any(gpu["used_bytes"] for gpu in stack.ask("gpus", "gpus")))
    # Swarm replaces them, at other addresses.
    stack.cluster("scale", "2")
    assert sorted(stack.run("mpirun hostname").split()) == ["compute-1", "compute-2"]


def a_service_that_is_absent_or_empty_leaves_the_hostfile_alone(site: Site) -> None:
    engine, hostfile = site.swarm, FOLDER / "hostfile"
    hostfile.write_text("as it was\n")
    networks = ["one", "two"]
    for network in networks:
        engine.docker("network", "create", "--driver=overlay", network)
    create = ["service", "create", "--detach", "--no-resolve-image", "--init", "--endpoint-mode=dnsrr"]
    for name, flags in {
        "emptied": ["--replicas=0"],
        "stuck": ["--constraint=node.labels.absent==true"],
        "twice": [f"--network={network}" for network in networks],
    }.items():
        engine.docker(*create, "--name", name, *flags, BASE_IMAGE, "sleep", "3600")
    on_two = partial(attempt, engine, OUTBOARD, "hostfile", "--service", "twice", "--network", "two")
    wait_for("the service runs", lambda: on_two().returncode == 0)
    subnet = engine.docker("network", "inspect", "--format={{(index .IPAM.Config 0).Subnet}}", "two")
    assert on_two().stdout.rsplit(".", 1)[0] == subnet.rsplit(".", 1)[0]
    for options, saying in {
        "--service empt": "there is no service empt; choose from emptied, ",
        "--service emptied": "the service emptied has no running container; scale it up",
        "--service stuck": "no running container (stuck.1 is pending)",
        "--service twice": "give --network; choose from one, two",
        "--service twice --network three": "is not on a network three",
        "--project absent": "there is no Compose project absent",
    }.items():
        fails(engine, saying, OUTBOARD, "hostfile", "--output", hostfile, *options.split())
    assert hostfile.read_text() == "as it was\n"
    engine.docker("service", "rm", "emptied", "stuck", "twice")


def compose_does_the_same_with_secrets_of_its_own(site: Site) -> None:
    project = Deployment(site.engine, "composed")
    project.up("--compose --containers 1 --slots 2 --kokkos none -- --simulate 2", owner=0)
    project.build("heat")
    project.check_heat(2)
    project.cluster("scale", "3", "--slots", "1")
    # The image has the library installed, so `run` is optional.
    project.check_heat(3, prefix="")

    hostfile = partial(attempt, site.engine, OUTBOARD, "hostfile", "--project", "composed")
    assert len(hostfile().stdout.splitlines()) == 5
    assert "choose from compute, launcher, server-1" in hostfile("--service", "absent").stderr
    compute = site.engine.docker("ps", "--quiet", "--filter=label=com.docker.compose.service=compute").split()
    site.engine.docker("kill", compute[0])
    wait_for("it has exited", lambda: "leaving out 1 of 3" in hostfile("--service", "compute").stderr)
    project.check_heat(2)
    site.engine.docker("kill", *compute[1:])
    wait_for("all have", lambda: "no running container" in hostfile("--service", "compute").stderr)

    files = ["host-key", "user-key", "pool.json", "server-1/key.json", "server-1/tokens.json"]
    assert all((project.state / file).read_text() != (site.stack.state / file).read_text() for file in files)
    project.take_down()


def no_image_or_setting_holds_a_secret_and_down_leaves_nothing(site: Site) -> None:
    stack, engine = site.stack, site.engine
    tokens = re.findall(r"outboard://(\w+)@", (stack.state / "pool.json").read_text())
    assert len(set(tokens)) == 2 and stack.state.stat().st_mode & 0o077 == 0
    settings = engine.docker("service", "inspect", *engine.docker("stack", "services", "--quiet", "stacked").split())
    for image in "stacked/server", "stacked/compute":
        settings += engine.docker("history", "--no-trunc", image)
        search = "grep -rlsI -e 'PRIVATE KEY-' -e outboard:// /etc /root /home /opt /run /var /tmp"
        search += "; cut -d: -f2 /etc/shadow"
        found = engine.docker("run", "--rm", "--network=none", "--entrypoint=sh", image, "-c", search)
        assert set(found.split()) <= {"*", "!", "!*"}, found
    assert not any(token in settings for token in tokens)
    fails(
        engine,
        "Permission denied (publickey)",
        *stack.command("run", "ssh", "-oPubkeyAuthentication=no", "compute", ":"),
    )
    stack.take_down()
    wait_for("the servers' volumes are gone", lambda: not engine.docker("volume", "ls", "--quiet"))


# The first needs an engine that is in no swarm yet, and the last takes the stack down.
CASES = [
    host_memory_works_under_the_default_profile,
    bad_input_starts_nothing_and_a_failed_start_leaves_nothing,
    the_examples_run_over_the_hostfile_before_and_after_scaling,
    kokkos_is_built_for_the_pool_and_runs_on_its_gpus,
    ranks_are_one_job_and_removed_containers_give_their_memory_back,
    a_service_that_is_absent_or_empty_leaves_the_hostfile_alone,
    compose_does_the_same_with_secrets_of_its_own,
    no_image_or_setting_holds_a_secret_and_down_leaves_nothing,
]


@contextmanager
def cases(cluster: Cluster, outboard: Path) -> Iterator[dict[str, Callable[[], None]]]:
    FOLDER.mkdir()
    run_tool(["strip", outboard, "-o", OUTBOARD])
    with engine(FOLDER / "engine", cluster.busybox, os.environ["PATH"]) as own:
        own.import_base()
        site = Site(own)
        yield {case.__name__: partial(case, site) for case in CASES}
