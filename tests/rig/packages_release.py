"""The commands that make a release: its images, and what they must refuse."""

import platform
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

from . import TESTS_DIR, containers
from .cases import Case, Failed
from .packages_installs import ALLOCATORS
from .toolkits import run_tool

RELEASE: list[str | Path] = [sys.executable, TESTS_DIR.parent / "deploy/packages/release.py"]


def refuses(arguments: list[str], *expected: str) -> str:
    done = subprocess.run([*RELEASE, *arguments], text=True, capture_output=True, timeout=containers.STEP_S)
    if done.returncode == 0 or not all(text in done.stderr for text in expected):
        raise Failed(f"{done.stderr}`{' '.join(arguments)}` was not refused with {expected}")
    return done.stderr


def licences() -> str:
    good = ["MIT/Apache-2.0", "GPL-3.0-only OR MIT", "(MIT OR GPL-2.0-only) AND ISC", "GPL-2.0-only AND ISC OR MIT"]
    bad = ["GPL-3.0-only", "MIT AND LGPL-2.1-only", "GPL-2.0-only AND (ISC OR MIT)", "MIT WITH Bison-exception-2.2", ""]
    with tempfile.TemporaryDirectory() as folder:

        def crate(name: str, manifest: str) -> Path:
            path = Path(folder, name)
            (path / "src").mkdir(parents=True)
            (path / "src/lib.rs").touch()
            (path / "Cargo.toml").write_text(f'[package]\nname = "{name}"\nversion = "1.0.0"\n{manifest}')
            return path

        named = {
            f"{kind}{number}": it for kind, each in (("good", good), ("bad", bad)) for number, it in enumerate(each)
        }
        for name, licence in named.items():
            (crate(name, f'license = "{licence}"' if licence else "") / "LICENSE").touch()
        crate("bare", 'license = "MIT"')
        user = crate("user", "[dependencies]\n" + "".join(f'{it}.path = "../{it}"\n' for it in [*named, "bare"]))
        run_tool(["cargo", "generate-lockfile", "--offline"], cwd=user)
        faults = [f"bad{number} v1.0.0 has the licence" for number in range(len(bad))]
        said = refuses(["licences", "--workspace", str(user)], *faults, "bare v1.0.0 has no licence file")
    if "good" in said:
        raise Failed(f"{said}a good licence was refused")
    return said


def images(dist: Path, mounts: list[str]) -> str:
    repository = f"outboard-tests-{secrets.token_hex(4)}"
    flags = ["--arch", platform.machine(), "--repository", repository, "--base", containers.newest_image()]
    try:
        with tempfile.TemporaryDirectory() as folder:
            run_tool(["cp", *dist.glob("*.tar.gz"), folder])
            server, client = run_tool([*RELEASE, "images", *flags, "--dist", folder, "--save"]).split()
            run_tool(["docker", "rmi", server, client])
            run_tool(["sh", "-c", "sha256sum --check SHA256SUMS && docker load -i outboard-images-*"], cwd=Path(folder))
        with containers.container(client, mounts) as box:
            box.ok("cat /usr/share/doc/outboard/*", "The Outboard project", "aws-lc-sys v")
            return box.ok(f"outboard serve --simulate 1 --detach; {ALLOCATORS}")
    finally:
        if made := run_tool(["docker", "images", "--format={{.Repository}}:{{.Tag}}", f"{repository}/*"]).split():
            run_tool(["docker", "rmi", *made])


def cases(dist: Path, mounts: list[str]) -> list[Case]:
    return [
        Case("release.licences", lambda _: licences()),
        Case("release.tag", lambda _: refuses(["dist", "--tag", "v0.0.0"], "the tag is v0.0.0", "Cargo.toml")),
        Case("release.images", lambda _: images(dist, mounts)),
    ]
