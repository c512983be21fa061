"""nvcc programs for glibc 2.17, on either architecture, and an emulator for those of aarch64."""

import shlex
import sys
from pathlib import Path

from . import TARGET_DIR, TESTS_DIR, containers, toolkits
from .behaviour import SOURCE_DIR, SUPPORT_DIR
from .build import Builder, code_for
from .toolkits import Toolkit, cached, conda_forge, run_tool

FOLDER = TARGET_DIR / "packages"
CONDA_NAMES = {"x86_64": "64", "aarch64": "aarch64"}
# The runtime of the default toolkit.
RUNTIME = "13.0.96"


def compiler(architecture: str, tool: str = "g++") -> Path:
    name = CONDA_NAMES[architecture]
    folder = conda_forge(f"gxx-14-{name}", [f"gxx_impl_linux-{name}=14", f"sysroot_linux-{name}=2.17"])
    return folder / f"bin/{architecture}-conda-linux-gnu-{tool}"


def runtime(architecture: str) -> Path:
    def install(folder: Path) -> None:
        flags = ["--quiet", "--no-deps", "--only-binary=:all:", f"--platform=manylinux2014_{architecture}"]
        run_tool(
            [sys.executable, "-m", "pip", "install", *flags, "--target", folder, f"nvidia-cuda-runtime=={RUNTIME}"]
        )

    return cached(f"cudart-{RUNTIME}-{architecture}", install) / "nvidia/cu13/lib"


def build(architecture: str, source: Path, arch: int) -> Path:
    """A program of cases, which needs nothing but glibc."""
    default = toolkits.from_wheels(toolkits.DEFAULT_RELEASE)
    toolkit = Toolkit(default.nvcc, runtime(architecture), ["-ccbin", str(compiler(architecture))])
    builder, headers = Builder(toolkit, FOLDER / architecture), sorted(SUPPORT_DIR.glob("*.h"))
    support = sorted(SUPPORT_DIR.glob("*.c*")) if source.parent == SOURCE_DIR else [SUPPORT_DIR / "check.cpp"]
    flags = ["-c", "-std=c++17", *code_for(arch)]
    objects = [builder.make(f"{it.stem}.o", flags, [it], headers) for it in [source, *support]]
    link = ["--no-device-link", f"-L{toolkit.library_dir}", "-Xcompiler", "-static-libstdc++,-static-libgcc"]
    return builder.make(source.stem, link, objects)


def for_containers(arch: int) -> Path:
    """The folder of the x86-64 programs: `allocators`, `lasting`, and a driver that finds no GPU."""
    build("x86_64", TESTS_DIR / "matrix/allocators.cu", arch)
    folder = build("x86_64", TESTS_DIR / "packages/lasting.cu", arch).parent
    (folder / "no_gpu.c").write_text("int cuInit(unsigned flags) { return 100; }\n")
    flags: list[str | Path] = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "no_gpu.so"]
    run_tool([compiler("x86_64", "gcc"), *flags, folder / "no_gpu.c"])
    return folder


def emulator() -> list[str]:
    """What goes before an aarch64 program to run it under glibc 2.17."""
    sysroot = compiler("aarch64").parent.parent / "aarch64-conda-linux-gnu/sysroot"
    return [str(containers.newest_root() / "usr/bin/qemu-aarch64"), "-L", str(sysroot)]


def emulated(program: Path, libraries: Path) -> Path:
    """A script that runs the aarch64 `program` with `libraries`."""
    script = program.parent / "emulated" / program.name
    script.parent.mkdir(exist_ok=True)
    command = shlex.join([*emulator(), "-E", f"LD_LIBRARY_PATH={libraries}", str(program)])
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return script
