"""Compiles the libraries and the program for one architecture, against the oldest glibc that is supported."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from rig import TARGET_DIR, TESTS_DIR, RigError
from rig.toolkits import cached, conda_forge, run_tool

ROOT = TESTS_DIR.parent
GLIBC = "2.17"
ARCHITECTURES = ("x86_64", "aarch64")
TOOLS = {"ziglang": "0.17.1", "cargo-zigbuild": "0.24.1", "wheel": "0.45.1"}
# The workspace's `rust-version`, and the newest for which conda-forge has both architectures' standard libraries.
CROSS_RUST = "1.94.0"
# The names that programs load, and the files that cargo makes.
LIBRARIES = {"libcuda.so.1": "libcuda.so", "libnvidia-ml.so.1": "libnvidia_ml.so"}
# glibc chooses the fastest of each for the processor. Zig's runtime has plain ones, which must not take their place.
FROM_GLIBC = {"memcpy", "memmove", "memset", "memcmp", "strlen"}


@dataclass(frozen=True)
class Built:
    architecture: str
    program: Path
    libraries: dict[str, Path]


def triple(architecture: str) -> str:
    return f"{architecture}-unknown-linux-gnu"


def tools() -> Path:
    """The folder of programs that link for an old glibc and that pack wheels."""

    def install(folder: Path) -> None:
        run_tool([sys.executable, "-m", "venv", folder])
        run_tool([folder / "bin/pip", "install", "--quiet", "--no-compile", *map("==".join, TOOLS.items())])

    return cached("dist-tools-" + "-".join(TOOLS.values()), install) / "bin"


def other_rust(architecture: str) -> list[Path]:
    """The folder of a Rust that can build for `architecture`, unless the one on PATH can."""
    if Path(run_tool(["rustc", "--print", "target-libdir", "--target", triple(architecture)]).strip()).is_dir():
        return []
    if not shutil.which("micromamba"):
        raise RigError(f"run `rustup target add {triple(architecture)}`, or install micromamba to have it fetched")

    packages = [f"rust={CROSS_RUST}", f"rust-std-{triple(architecture)}={CROSS_RUST}"]
    return [conda_forge(f"rust-{CROSS_RUST}-{architecture}", packages) / "bin"]


def build(architecture: str) -> Built:
    folders = [*other_rust(architecture), tools()]
    # `cargo xtask` leaves the names of its own toolchain's programs here.
    env = {name: value for name, value in os.environ.items() if name not in ("CARGO", "RUSTC")}
    env["PATH"] = os.pathsep.join([*map(str, folders), env["PATH"]])
    # One folder for each architecture, since two toolchains would each rebuild the other's build scripts.
    target_dir = TARGET_DIR / "dist-build" / architecture
    made = target_dir / triple(architecture) / "dist"
    cargo = ["cargo", "zigbuild", "--locked", "--profile", "dist", "--target", f"{triple(architecture)}.{GLIBC}"]
    for packages in ["outboard-client", "outboard-nvml"], ["outboard"]:
        command = [*cargo, "--target-dir", str(target_dir), *(f"--package={package}" for package in packages)]
        if subprocess.run(command, cwd=ROOT, env=env | {"OUTBOARD_CLIENT_DIR": str(made)}).returncode != 0:
            raise RigError(f"{' and '.join(packages)} did not build for {architecture}")
    built = Built(architecture, made / "outboard", {name: made / file for name, file in LIBRARIES.items()})
    for path in built.program, *built.libraries.values():
        inspect(path)
    return built


def inspect(path: Path) -> None:
    """Fails if the file would not load on every supported system, or would be slower than a plain build."""
    listing = run_tool(["readelf", "--wide", "--dynamic", "--dyn-syms", path])
    newest = max(tuple(map(int, it.split("."))) for it in re.findall(r"@GLIBC_([\d.]+)", listing))
    if newest > tuple(map(int, GLIBC.split("."))):
        raise RigError(f"{path} needs a glibc newer than {GLIBC}")
    # A library may be linked with names left open, which would then fail in the program that loads it.
    if unbound := re.findall(r"(?m) GLOBAL +DEFAULT +UND (\w+)$", listing):
        raise RigError(f"{path} uses {', '.join(unbound)}, which glibc {GLIBC} lacks; make the call through rustix")
    needed = set(re.findall(r"Shared library: \[(?:lib)?(.*?)[-.]", listing))
    if others := needed - {"c", "m", "dl", "rt", "pthread", "util", "ld"}:
        raise RigError(f"{path} needs libraries beyond glibc: {', '.join(sorted(others))}")
    if missing := FROM_GLIBC - set(re.findall(r"UND (\w+)@GLIBC", listing)):
        raise RigError(f"{path} has slow copies of its own of glibc's {', '.join(sorted(missing))}")
    if "memcpy@GLIBC_2.2.5" in listing:
        raise RigError(f"{path} uses the old memcpy, which glibc does not tune for the processor")
