"""Containers of several Linux systems, made from Debian's and conda-forge's packages. No image is pulled."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .cases import Failed
from .toolkits import cached, conda_forge, run_tool

NEWEST_DEBIAN = "trixie"
AS_ROOT = [] if os.geteuid() == 0 else ["sudo", "-n"]
STEP_S = 300


def obstacle() -> str | None:
    """Why this machine cannot make the containers, if there is a reason."""
    if missing := [it for it in ("docker", "debootstrap", "micromamba") if not shutil.which(it)]:
        return f"it needs {' and '.join(missing)}"
    if subprocess.run([*AS_ROOT, "true"]).returncode != 0:
        return "it needs root, or sudo without a password"
    return "it needs a running Docker" if subprocess.run(["docker", "ps"], capture_output=True).returncode else None


def debian_root(name: str, packages: list[str]) -> Path:
    """The root folder of the least Debian that has `packages`."""

    def install(folder: Path) -> None:
        folder.mkdir()
        flags = ["--variant=minbase", f"--include={','.join(packages)}"]
        run_tool([*AS_ROOT, "debootstrap", *flags, NEWEST_DEBIAN, folder / "root"])
        # Downloads, documentation and emulators of other processors are most of it.
        unused = "rm -rf var/cache/apt/archives/*.deb usr/share/doc/* usr/share/locale/*"
        emulators = "find usr/bin -name 'qemu-*' ! -name qemu-aarch64 -delete"
        run_tool([*AS_ROOT, "sh", "-c", f"{unused}; {emulators}"], cwd=folder / "root")

    return cached(f"debian-{NEWEST_DEBIAN}-{name}", install) / "root"


def newest_root() -> Path:
    return debian_root("packages", ["systemd", "python3-venv", "busybox-static", "musl", "qemu-user"])


def image(name: str, root: Callable[[Path], Path]) -> str:
    """The image `name`, which is kept. `root` gets an empty folder, and returns the image's root folder."""
    tag = f"outboard-tests/{name}"
    if not run_tool(["docker", "images", "--quiet", tag]).strip():
        with tempfile.TemporaryDirectory() as scratch:
            pack = f'{" ".join(AS_ROOT)} tar -c -C "$0" . | docker import - {tag}'
            run_tool(["bash", "-o", "pipefail", "-c", pack, root(Path(scratch))])
    return tag


def newest_image() -> str:
    return image(NEWEST_DEBIAN, lambda _: newest_root())


def small_image(name: str, libraries: Callable[[Path], object]) -> str:
    """Busybox, and what `libraries` puts into the root folder."""

    def root(folder: Path) -> Path:
        for part in "bin", "etc", "lib", "tmp":
            (folder / part).mkdir()
        busybox = shutil.copy(newest_root() / "usr/bin/busybox", folder / "bin")
        for program in set(run_tool([busybox, "--list"]).split()) - {"busybox"}:
            (folder / "bin" / program).symlink_to("busybox")
        libraries(folder)
        folder.chmod(0o755)
        return folder

    return image(name, root)


def glibc_image(version: str) -> str:
    def libraries(folder: Path) -> None:
        sysroot = conda_forge(f"glibc-{version}", [f"sysroot_linux-64={version}"]) / "x86_64-conda-linux-gnu/sysroot"
        (folder / "lib64").mkdir()
        for name in "ld-linux-x86-64", "libc", "libm", "libdl", "librt", "libpthread", "libutil":
            for path in sysroot.glob(f"lib64/{name}.so.*"):
                shutil.copy(path, folder / "lib64")

    return small_image(f"glibc-{version}", libraries)


def musl_image() -> str:
    loader = "lib/ld-musl-x86_64.so.1"
    return small_image("musl", lambda folder: shutil.copy(newest_root() / loader, folder / loader))


@dataclass(frozen=True)
class Container:
    name: str

    def attempt(self, script: str) -> tuple[int, str]:
        """The exit status of a shell script, and all that it printed."""
        command = ["docker", "exec", self.name, "sh", "-ec", f"exec 2>&1; {script}"]
        try:
            done = subprocess.run(command, text=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=STEP_S)
        except subprocess.TimeoutExpired:
            raise Failed(f"`{script}` did not end in {STEP_S} s") from None
        return done.returncode, done.stdout + done.stderr

    def ok(self, script: str, *expected: str) -> str:
        """Runs a script that must succeed, and print each of `expected`."""
        return self._judge(script, True, expected)

    def refuses(self, script: str, *expected: str) -> str:
        return self._judge(script, False, expected)

    def wait_until(self, condition: str) -> None:
        self.ok(f"until {{ {condition}; }} >/dev/null 2>&1; do sleep 0.2; done")

    def _judge(self, script: str, succeeds: bool, expected: tuple[str, ...]) -> str:
        status, output = self.attempt(script)
        lacking = [text for text in expected if text not in output]
        if (status == 0) != succeeds or lacking:
            raise Failed(f"{output}`{script}` ended with {status}" + (f", without {lacking}" if lacking else ""))
        return output


@contextmanager
def container(image: str, flags: list[str], first: str = "exec sleep 3600") -> Iterator[Container]:
    """A running container, with no network unless `flags` give it one. `first` is its first process's script."""
    name = f"outboard-tests-{secrets.token_hex(4)}"
    network = [] if any(flag.startswith("--network") for flag in flags) else ["--network=none"]
    try:
        run_tool(["docker", "run", "--detach", "--rm", "--name", name, *network, *flags, image, "sh", "-ec", first])
        yield Container(name)
    finally:
        subprocess.run(["docker", "rm", "--force", name], capture_output=True)
