"""The behaviour tests: one program for each file in tests/cuda, and the cases that each program lists."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import (
    TARGET_DIR,
    TESTS_DIR,
    costs,
    generated,
    linked,
    managed_memory,
    moved_state,
    nccl,
    nccl_plugin,
    network,
    product,
    stress,
)
from .build import Builder, code_for
from .cases import USERFAULTFD_LIMITS, Case, cases_of
from .toolkits import Toolkit

SOURCE_DIR = TESTS_DIR / "cuda"
SUPPORT_DIR = SOURCE_DIR / "support"
BUILD_DIR = TARGET_DIR / "behaviour"

# Subjects that are also run with the shared runtime, under the name SUBJECT-shared.
ALSO_SHARED = {"kernels"}
# Subjects that are built with relocatable device code. Each is also built for an older GPU, under the name
# SUBJECT-older, so that the driver has to link it again.
RELOCATABLE = {"linked"}
# Subjects that are also run with each limit on userfaultfd, under the name SUBJECT-LIMIT. On one host,
# managed memory then stays in shared pages, so SUBJECT-card asks for it to be on the card.
ALSO_LIMITED = {"host_memory", "managed_memory", "managed_variables"}
# Subjects whose program is also run by the cases of another.
BORROWED_BY = {"product": "costs"}


def cases(toolkit: Toolkit, arch: int, filters: list[str], jobs: int, programs: int) -> list[Case]:
    builder = Builder(toolkit, BUILD_DIR)
    shutil.copyfile(TESTS_DIR.parent / "crates/abi/exports/libcuda.txt", builder.folder / "exports.txt")
    headers = sorted(SUPPORT_DIR.glob("*.h"))
    sources = [source for source in sorted(SOURCE_DIR.glob("*.cu")) if may_match(source.stem, filters)]

    def compile_source(source: Path) -> Path:
        flags = ["-dc" if source.stem in RELOCATABLE else "-c", "-std=c++17", *code_for(arch)]
        own_headers = sorted(SOURCE_DIR.glob(f"{source.stem}/*.h"))
        return builder.make(f"{source.stem}.o", flags, [source], [*headers, *own_headers])

    def build_subject(source: Path) -> list[Case]:
        objects = [compile_source(source), *(future.result() for future in support)]
        link = ["-ldl", "-lpthread", *(code_for(arch) if source.stem in RELOCATABLE else ["--no-device-link"])]
        program = builder.make(source.stem, [*link, "-cudart", "static"], objects)
        found = cases_of(program) + moved_state.cases(program)
        if source.stem in ALSO_SHARED:
            shared = [*link, "-cudart", "shared", "-Xlinker", f"-rpath={toolkit.library_dir}"]
            found += cases_of(builder.make(f"{source.stem}-shared", shared, objects))
        if source.stem in RELOCATABLE:
            objects[0] = builder.make(f"{source.stem}-older.o", ["-dc", "-std=c++17", *code_for(75)], [source], headers)
            older = builder.make(f"{source.stem}-older", ["-ldl", "-lpthread", *code_for(75)], objects)
            found += cases_of(older) + linked.cases(program) + linked.cases(older)
        if source.stem in ALSO_LIMITED:
            for limit in USERFAULTFD_LIMITS:
                found += cases_of(program, f"{source.stem}-{limit}", "outboard", f"USERFAULTFD={limit}")
            on_card = "USERFAULTFD=forbidden", "OUTBOARD_MANAGED_MEMORY=card"
            found += cases_of(program, f"{source.stem}-card", "outboard", "one-host", *on_card)
        if source.stem == "managed_memory":
            found += managed_memory.cases(program)
        if source.stem == "product":
            found += product.cases(program)
        if source.stem == "costs":
            found += costs.cases(program)
        if source.stem == "nccl":
            found += nccl.cases(program)
        if source.stem == "nccl_plugin":
            found += nccl_plugin.cases(program)
        if source.stem == "network":
            found += network.cases(program)
        if source.stem == "stress":
            found += stress.cases(program)
        if source.stem == "generated":
            found += generated.cases(program, programs)
        return found

    with ThreadPoolExecutor(jobs) as pool:
        support = [pool.submit(compile_source, source) for source in sorted(SUPPORT_DIR.glob("*.c*"))]
        images = pool.submit(build_images, builder, arch)
        found = [case for subject in pool.map(build_subject, sources) for case in subject]
        images.result()
    return found


def may_match(subject: str, filters: list[str]) -> bool:
    """A filter with a dot in it spells out the end of a subject, so the other subjects need not be built."""
    prefixes = [text.partition(".")[0].partition("-")[0] if "." in text else "" for text in filters]
    users = subject, BORROWED_BY.get(subject, subject)
    return any(user.endswith(prefix) for user in users for prefix in prefixes or [""])


def build_images(builder: Builder, arch: int) -> None:
    """Builds one source into each kind of code image, beside the programs that load them."""
    source = SOURCE_DIR / "images/sample.cu"
    ptx = builder.make("sample.ptx", ["-ptx", "-arch=compute_75"], [source])
    builder.make("sample.cubin", ["-cubin", "-lineinfo", f"-arch=sm_{arch}"], [source])
    builder.make("sample.fatbin", ["-fatbin", *code_for(arch)], [ptx])
    builder.make("foreign.cubin", ["-cubin", "-arch=sm_75" if arch >= 80 else "-arch=sm_90"], [ptx])
