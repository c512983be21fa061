"""CUDA toolkits: finding one, and fetching each version once into a cache."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from . import TARGET_DIR, RigError

DEFAULT_RELEASE = "13.0.2"
CACHE_DIR = Path(os.environ.get("OUTBOARD_TOOLKITS", TARGET_DIR / "toolkits")).resolve()
DEBIAN_SOURCES = Path("/etc/apt/sources.list.d/debian.sources")


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    library_dir: Path
    flags: list[str] = field(default_factory=list)
    search_path: list[Path] = field(default_factory=list)

    @staticmethod
    def around(nvcc: Path) -> "Toolkit":
        """The toolkit in NVIDIA's usual layout that `nvcc` belongs to."""
        root = nvcc.resolve().parent.parent
        return Toolkit(nvcc.resolve(), root / ("lib64" if (root / "lib64/libcudart.so").exists() else "lib"))

    def run(self, arguments: list[str | Path]) -> str:
        path = os.pathsep.join([*map(str, self.search_path), os.environ["PATH"]])
        return run_tool([self.nvcc, *self.flags, *arguments], env={**os.environ, "PATH": path})


def run_tool(command: list[str | Path], env: dict[str, str] | None = None, cwd: Path | None = None) -> str:
    """Runs a build or install step, and returns its output."""
    try:
        done = subprocess.run(command, env=env, cwd=cwd, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        raise RigError(f"cannot run {command[0]}: {error.strerror}; install it and put it on PATH") from None
    if done.returncode != 0:
        raise RigError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout[-6000:]}")
    return done.stdout


@contextmanager
def private_apt(folder: Path, **changed: str) -> Iterator[Callable[..., Path]]:
    """Runs `apt-get` with lists of its own, so that the system's stay as they are. Each call gives the folder that it
    downloads into, which is temporary. `changed` replaces fields of Debian's sources, such as `Components`."""
    apt = folder / "apt"
    for part in "sources", "lists/partial", "cache/archives/partial":
        (apt / part).mkdir(parents=True)
    settings = [f"State::lists={apt}/lists", f"Cache={apt}/cache"]
    if changed:
        sources = DEBIAN_SOURCES.read_text()
        for name, value in changed.items():
            sources = re.sub(f"(?m)^{name}:.*", f"{name}: {value}", sources)
        (apt / "sources/debian.sources").write_text(sources)
        settings += ["Etc::sourcelist=-", f"Etc::sourceparts={apt}/sources"]

    def apt_get(*arguments: str) -> Path:
        run_tool(["apt-get", "-qq", *(f"-oDir::{setting}" for setting in settings), *arguments], cwd=apt)
        return apt

    apt_get("update")
    yield apt_get
    shutil.rmtree(apt)


def default() -> Toolkit:
    """The behaviour tests' toolkit: the one that OUTBOARD_NVCC names, else CUDA 13 from PATH, else a fetched 13.0."""
    if named := os.environ.get("OUTBOARD_NVCC"):
        if not (found := shutil.which(named)):
            raise RigError(f"OUTBOARD_NVCC is {named}, which is not a program; correct it or unset it")
        return Toolkit.around(Path(found))
    if (found := shutil.which("nvcc")) and "release 13." in run_tool([found, "--version"]):
        return Toolkit.around(Path(found))
    return from_wheels(DEFAULT_RELEASE)


def cached(name: str, install: Callable[[Path], None]) -> Path:
    """The folder `name` of the cache, filled by `install` unless an earlier call ran to its end."""
    folder = CACHE_DIR / name
    CACHE_DIR.mkdir(parents=True, exist_ok=True)
    with open(CACHE_DIR / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            sys.stderr.write(f"fetching {name} into {CACHE_DIR}\n")
            shutil.rmtree(folder, ignore_errors=True)
            install(folder)
            (folder / ".complete").touch()
    return folder


def conda_forge(name: str, packages: list[str]) -> Path:
    """The folder `name` of the cache, with `packages` installed in it."""

    def install(folder: Path) -> None:
        run_tool(["micromamba", "create", "--yes", "--quiet", "--prefix", folder, "-c", "conda-forge", *packages])

    return cached(name, install)


def from_wheels(version: str) -> Toolkit:
    """A CUDA 13 compiler and runtime from NVIDIA's Python wheels."""

    def install(folder: Path) -> None:
        wheels = f"cuda-toolkit[nvcc,cudart,crt,nvvm,cccl]=={version}"
        run_tool([sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder, wheels])
        # The wheels lack the names under which nvcc and the linker look.
        for link, target in ("lib64", "lib"), ("lib/libcudart.so", "libcudart.so.13"):
            if not (path := folder / "nvidia/cu13" / link).exists():
                path.symlink_to(target)

    return Toolkit.around(cached(f"cuda-{version}", install) / "nvidia/cu13/bin/nvcc")


def from_conda_forge(version: str) -> Toolkit:
    """A CUDA 12 compiler and runtime. The wheels of CUDA 12 have no nvcc."""
    packages = [f"cuda-version={version}", "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static"]
    folder = conda_forge(f"cuda-{version}", packages)
    return Toolkit(folder / "bin/nvcc", folder / "lib")


def from_debian(version: str) -> Toolkit:
    """Debian's non-free toolkit, unpacked and not installed. Debian 12 has 11.8, which no other source offers."""

    def install(folder: Path) -> None:
        if not DEBIAN_SOURCES.exists():
            raise RigError(f"CUDA {version} comes from Debian 12; on other systems, leave it out with --toolkits")
        packages = [f"{name}={version}*" for name in ("nvidia-cuda-toolkit", "nvidia-cuda-dev", "libcudart11.0")]
        with private_apt(folder, Components="non-free") as apt_get:
            for package in apt_get("download", *packages).glob("*.deb"):
                if package.name.startswith("nvidia-cuda-dev"):
                    # Most of it is gigabytes of static libraries that the tests do not use.
                    wanted = "'./usr/include/*' '*/libcudart*' '*/libcudadevrt.a'"
                    unpack = f'dpkg-deb --fsys-tarfile "$0" | tar -x --wildcards {wanted}'
                    run_tool(["sh", "-c", unpack, package], cwd=folder)
                else:
                    run_tool(["dpkg-deb", "--extract", package, folder])

    usr = cached(f"cuda-{version}", install) / "usr"
    private, libraries = usr / "lib/nvidia-cuda-toolkit", usr / f"lib/{platform.machine()}-linux-gnu"
    # It refuses g++ 12 by its number, yet builds these programs with it.
    flags = ["-allow-unsupported-compiler", "--dont-use-profile", f"--libdevice-directory={private}/libdevice"]
    flags += [f"-I{usr}/include", f"-L{libraries}", "-ccbin", shutil.which("g++") or "g++"]
    return Toolkit(private / "bin/nvcc", libraries, flags, [usr / "bin", private / "bin"])
