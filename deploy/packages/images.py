"""The container images of a release: `deploy/images/build` around the program in each tarball."""

import tempfile
from pathlib import Path

from compiling import ROOT
from formats import DEBIAN_ARCHITECTURES
from rig import RigError
from rig.toolkits import run_tool

KINDS = ("server", "client")


def tag(version: str, architecture: str) -> str:
    return f"{version}-{DEBIAN_ARCHITECTURES[architecture]}"


def build(dist: Path, version: str, architecture: str, repository: str, base: str | None) -> None:
    tarball = dist / f"outboard-{version}-linux-{architecture}.tar.gz"
    if not tarball.exists():
        raise RigError(f"{tarball} does not exist; make it with `cargo xtask dist`")
    flags = ["--repository", repository, "--tag", tag(version, architecture), *(["--base", base] if base else [])]
    flags += ["--platform", f"linux/{DEBIAN_ARCHITECTURES[architecture]}"]
    with tempfile.TemporaryDirectory(prefix="outboard-images-") as folder:
        run_tool(["tar", "-xf", tarball, "--strip-components=1", "-C", folder])
        flags += ["--notices", f"{folder}/share/doc/outboard"]
        run_tool([ROOT / "deploy/images/build", *flags, f"{folder}/bin/outboard"])
    print(*(f"{repository}/{kind}:{tag(version, architecture)}" for kind in KINDS), sep="\n")


def save(dist: Path, version: str, architecture: str, repository: str) -> None:
    names = [f"{repository}/{kind}:{tag(version, architecture)}" for kind in KINDS]
    path = dist / f"outboard-images-{version}-{DEBIAN_ARCHITECTURES[architecture]}.tar.gz"
    run_tool(["bash", "-o", "pipefail", "-c", 'docker save "$@" | gzip >"$0"', path, *names])


def push(version: str, architectures: list[str], repository: str) -> None:
    for kind in KINDS:
        parts = [f"{repository}/{kind}:{tag(version, architecture)}" for architecture in architectures]
        for part in parts:
            run_tool(["docker", "push", part])
        for whole in f"{repository}/{kind}:{version}", f"{repository}/{kind}:latest":
            run_tool(["docker", "manifest", "create", "--amend", whole, *parts])
            run_tool(["docker", "manifest", "push", "--purge", whole])
