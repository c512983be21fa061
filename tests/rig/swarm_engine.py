"""A Docker engine of the tests' own, and what stands in for the base image and the Kokkos that users download.

It has its own network, mounts and processes inside the cluster's, so the machine's engine is never asked anything.
"""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import TESTS_DIR, RigError, toolkits
from .cluster import wait_for
from .processes import Process
from .toolkits import cached, private_apt, run_tool

DEPLOY = TESTS_DIR.parent / "deploy/swarm"
BASE_IMAGE = "localhost/debian-with-nvcc"
# Kokkos 3.4 cannot be built with CUDA 13, nor with a newer Debian's compiler.
DEBIAN, CUDA = "bookworm", "12.9"
ADDRESS = "192.0.2.2"
NEEDED = {"dockerd": "docker.io", "docker": "docker.io", "mmdebstrap": "mmdebstrap", "ssh-keygen": "openssh-client"}


def fetch_base() -> Path:
    """An archive of Debian with the compute image's packages, since builds in the engine have no network."""
    if missing := sorted({package for program, package in NEEDED.items() if not shutil.which(program)}):
        raise RigError(f"the cases of Swarm and Compose need Debian's packages {', '.join(missing)}; install them")
    packages = (DEPLOY / "image/packages").read_text().split()

    def install(folder: Path) -> None:
        folder.mkdir()
        flags = ["--variant=apt", f"--include={','.join(packages)}", "--dpkgopt=force-unsafe-io"]
        flags += [f"--dpkgopt=path-exclude=/usr/share/{unused}/*" for unused in ("doc", "man", "locale")]
        run_tool(["mmdebstrap", *flags, '--customize-hook=rm "$1"/etc/ssh/ssh_host_*', DEBIAN, folder / "root.tar"])
        cuda = toolkits.from_conda_forge(CUDA).nvcc.parent.parent
        run_tool(["tar", "-rf", folder / "root.tar", "-C", cuda, r"--transform=s,^\.,./usr/local/cuda,S", "."])

    return cached(f"debian-{DEBIAN}-mpi-{len(packages)}", install) / "root.tar"


def fetch_kokkos() -> Path:
    """An archive of Kokkos 3.4, which is the only source that Debian has: a part of Trilinos's."""

    def install(folder: Path) -> None:
        with private_apt(folder, Types="deb-src") as apt_get:
            apt = apt_get("source", "--download-only", "trilinos")
            archive = next(apt.glob("trilinos_*.orig.tar.*"))
            run_tool(["tar", "-xf", archive, "--strip-components=2", "--wildcards", "*/packages/kokkos/*"], cwd=apt)
            # CUDA 12 has dropped the wrapper's default architecture, and changed the half type, which is optional.
            for file, change in [
                ("bin/nvcc_wrapper", 's/^default_arch="sm_35"/default_arch="sm_80"/'),
                ("core/src/Cuda/Kokkos_Cuda_Half.hpp", "s/^#ifdef KOKKOS_ENABLE_CUDA$/#if 0/"),
            ]:
                run_tool(["sed", "-i", change, apt / "kokkos" / file])
            run_tool(["tar", "-czf", folder / "kokkos.tar.gz", "kokkos"], cwd=apt)

    return cached("kokkos-3.4", install) / "kokkos.tar.gz"


@dataclass(frozen=True)
class Engine:
    # Leads `docker` to this engine.
    env: dict[str, str]

    def docker(self, *arguments: str | Path) -> str:
        return run_tool(["docker", *arguments], env=self.env)

    def import_base(self) -> None:
        path = "ENV PATH=/usr/local/cuda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self.docker("import", "--change", path, fetch_base(), BASE_IMAGE)

    def start_swarm(self) -> None:
        self.docker("swarm", "init", "--advertise-addr", ADDRESS)


@contextmanager
def engine(folder: Path, busybox: Path, path: str) -> Iterator[Engine]:
    folder.mkdir()
    settings = {
        "hosts": [f"unix://{folder}/docker.sock"],
        "data-root": f"{folder}/data",
        "storage-driver": "overlay2",
        # The cluster removes what is left below this one.
        "cgroup-parent": "/k8s.io/docker",
        # Nothing listens there, so a name that is not a container's fails at once.
        "dns": [ADDRESS],
    }
    (folder / "daemon.json").write_text(json.dumps(settings))
    env = {"PATH": path, "HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/docker.sock"}
    # With the cluster's /run, it would take the kubelet's containerd for its own.
    script = f"""
        mount -t tmpfs tmpfs /run && mount --make-rshared /
        {busybox} ip link set lo up && {busybox} ip address add {ADDRESS}/32 dev lo
        dockerd --config-file {folder}/daemon.json & wait
    """
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with Process([*unshare, "sh", "-ec", script], env) as daemon:

        def answers() -> bool:
            if daemon.wait(0) is not None:
                raise RigError(f"Docker's engine has ended:\n{daemon.output()[-3000:]}")
            return subprocess.run(["docker", "ps"], env=env, capture_output=True).returncode == 0

        wait_for("Docker's engine answers", answers)
        yield Engine(env)
    # It is in memory, and large.
    shutil.rmtree(folder, ignore_errors=True)
