"""The version matrix: one program built with every toolkit, with the static and with the shared runtime.

The cells are built into a folder that holds all they need, so it can be copied to a machine with a GPU.
"""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from . import TARGET_DIR, TESTS_DIR, RigError, toolkits
from .build import Builder, code_for
from .cases import Case, cases_of

# Oldest first.
TOOLKITS: dict[str, Callable[[], toolkits.Toolkit]] = {
    "11.8": partial(toolkits.from_debian, "11.8"),
    "12.2": partial(toolkits.from_conda_forge, "12.2"),
    "12.9": partial(toolkits.from_conda_forge, "12.9"),
    "13.0": partial(toolkits.from_wheels, toolkits.DEFAULT_RELEASE),
    "13.5": partial(toolkits.from_wheels, "13.5.0"),
}

CHECK = TESTS_DIR / "cuda/support/check"
LINK = ["--no-device-link", "-Wno-deprecated-gpu-targets", "-ldl", "-lpthread", "-Xlinker", "--strip-all"]
BESIDE_PROGRAM = ["-Xlinker", "-rpath=$ORIGIN"]


def build(versions: list[str], arch: int, folder: Path, jobs: int) -> None:
    """Fills `folder` with a folder for each toolkit, and one for two runtimes if there are two toolkits."""
    versions = [version for version in TOOLKITS if version in versions]
    for old in [*folder.glob("cuda-*"), *folder.glob("mixed")]:
        shutil.rmtree(old)

    def objects(builder: Builder, *sources: Path) -> list[Path]:
        flags = ["-c", "-std=c++17", "-Xcompiler", "-fPIC", *code_for(arch)]
        return [builder.make(f"{source.stem}.o", flags, [source], [CHECK.with_suffix(".h")]) for source in sources]

    def program(builder: Builder, source: str, name: str, flags: list[str]) -> Path:
        return builder.make(
            name, LINK + flags, objects(builder, TESTS_DIR / "matrix" / source, CHECK.with_suffix(".cpp"))
        )

    def build_cells(version: str) -> Builder:
        builder = Builder(TOOLKITS[version](), TARGET_DIR / "matrix/build" / version)
        static = program(builder, "allocators.cu", "static", ["-cudart", "static"])
        shared = program(builder, "allocators.cu", "shared", ["-cudart", "shared", *BESIDE_PROGRAM])
        # The shortest name is the one that programs ask for.
        runtime = min(builder.toolkit.library_dir.glob("libcudart.so.*"), key=lambda path: len(path.name))
        publish(folder / f"cuda-{version}", static, shared, runtime)
        return builder

    with ThreadPoolExecutor(jobs) as pool:
        oldest, *newer = pool.map(build_cells, versions)
    if newer:
        plugin = oldest.make("plugin.so", [*LINK, "-shared"], objects(oldest, TESTS_DIR / "matrix/plugin.cu"))
        publish(folder / "mixed", program(newer[-1], "two_runtimes.cu", "two-runtimes", []), plugin)


def publish(folder: Path, *files: Path) -> None:
    folder.mkdir(parents=True)
    for file in files:
        shutil.copy(file, folder)


def cases(folder: Path) -> list[Case]:
    programs = sorted(path for path in folder.resolve().glob("*/*") if ".so" not in path.name)
    if not programs:
        raise RigError(f"{folder} holds no cells; make them with `tests/run.py matrix --build-into {folder}`")
    return [case for program in programs for case in cases_of(program, f"{program.parent.name}-{program.name}")]
