"""The released client on other systems than the server's: old and new glibcs, and aarch64."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import TESTS_DIR, containers
from . import packages_programs as programs
from .behaviour import SOURCE_DIR, may_match
from .cases import Case, Failed, cases_of, checked_output
from .targets import Target

# By the version that each one's libc must report.
SYSTEMS: dict[str, Callable[[], str]] = {
    "2.17": partial(containers.glibc_image, "2.17"),
    "2.28": partial(containers.glibc_image, "2.28"),
    "2.41": containers.newest_image,
}
# The behaviour tests that run under the emulator: those in which structures and memory cross between the two.
EMULATED = ["kernels", "launches", "copies", "host_memory", "graphs", "callbacks"]


def under_glibc(version: str, image: str, mounts: list[str], target: Target) -> str:
    assert target.server
    flags = [*mounts, "--network=host", f"--volume={target.server.state_dir}:{target.server.state_dir}"]
    with containers.container(image, [*flags, f"--env=OUTBOARD_SERVER={target.address}"]) as box:
        box.ok("$(ls /lib64/libc.so.6 /lib/*/libc.so.6 2>/dev/null)", f"release version {version}")
        box.ok("cd /tmp; for it in /dist/*-x86_64.tar.gz; do tar -xzf $it --strip-components 1; done")
        box.refuses("/programs/allocators allocators", "cudaErrorInsufficientDriver")
        box.ok("LD_LIBRARY_PATH=/tmp/lib /programs/allocators allocators")
        box.ok("/tmp/bin/outboard run -- /programs/allocators allocators")
        box.ok("/tmp/bin/outboard run -- nvidia-smi -L", "GPU 0: ")
        # The server and its workers too.
        return box.ok("/tmp/bin/outboard run --simulate 1 -- /programs/allocators allocators")


def aarch64_program(outboard: Path, program: Path, target: Target) -> str:
    """The aarch64 `outboard` chooses a GPU, and sets a program up with the libraries that it carries."""
    run = [*programs.emulator(), str(outboard), "run", "--", *programs.emulator()]
    said = checked_output(target, [*run, str(outboard), "smi", "-L"], [], {})
    if "GPU 0: " not in said:
        raise Failed(f"{said}NVML shows no GPU")
    return checked_output(target, [*run, str(program), "allocators"], [], {})


def cases(mounts: list[str], aarch64: Path | None, arch: int, filters: list[str]) -> list[Case]:
    """`aarch64` is the folder into which that architecture's tarballs are unpacked."""
    alone = frozenset({"alone"})
    found = [
        Case(f"glibc.{version}", partial(under_glibc, version, image(), mounts), alone)
        for version, image in SYSTEMS.items()
    ]
    if aarch64:
        allocators = programs.build("aarch64", TESTS_DIR / "matrix/allocators.cu", arch)
        found.append(Case("aarch64.program", partial(aarch64_program, aarch64 / "bin/outboard", allocators), alone))
        for subject in (it for it in EMULATED if may_match(f"aarch64-{it}", filters)):
            program = programs.build("aarch64", SOURCE_DIR / f"{subject}.cu", arch)
            found += cases_of(programs.emulated(program, aarch64 / "lib"), f"aarch64-{subject}")
    return found
