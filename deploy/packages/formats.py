"""The kinds of package. Each takes one architecture's build, and returns the file that it made."""

import gzip
import io
import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from compiling import GLIBC, Built, tools
from rig.toolkits import run_tool

HERE = Path(__file__).parent
SUMMARY = "Run unmodified CUDA programs on a pool of remote, shared GPUs"
DESCRIPTION = """\
Outboard turns the GPUs of any Linux machines into one pool. A CUDA program on a
machine with no NVIDIA driver uses them through a drop-in libcuda.so.1.
The one program is both the client and the server. It is not NVIDIA's product."""
DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class File:
    content: bytes = b""
    mode: int = 0o644
    link_to: str = ""


Tree = dict[str, File]


@dataclass(frozen=True)
class Release:
    """What the packages of all architectures have in common."""

    version: str
    # Of every file, so that equal content gives equal packages.
    time_s: int
    manual: bytes
    # By the name of the shell.
    completions: dict[str, bytes]
    legal: Tree
    folder: Path


def below(folder: str, tree: Tree) -> Tree:
    return {f"{folder}/{name}": file for name, file in tree.items()}


def script(path: Path) -> File:
    return File(path.read_bytes(), 0o755)


def help_files(release: Release, zsh_folder: str = "site-functions") -> Tree:
    return {
        "share/man/man1/outboard.1.gz": File(gzip.compress(release.manual, mtime=0)),
        "share/bash-completion/completions/outboard": File(release.completions["bash"]),
        f"share/zsh/{zsh_folder}/_outboard": File(release.completions["zsh"]),
        "share/fish/vendor_completions.d/outboard.fish": File(release.completions["fish"]),
    }


def tarball(release: Release, name: str, tree: Tree) -> Path:
    path = release.folder / f"{name}.tar.gz"
    with gzip.GzipFile(path, "wb", mtime=0) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        for member, file in sorted(below(name, tree | below("share/doc/outboard", release.legal)).items()):
            entry = tarfile.TarInfo(member)
            entry.size, entry.mode, entry.mtime = len(file.content), file.mode, release.time_s
            if file.link_to:
                entry.type, entry.linkname = tarfile.SYMTYPE, file.link_to
            archive.addfile(entry, io.BytesIO(file.content))
    return path


def program_tarball(release: Release, built: Built) -> Path:
    tree = {"bin/outboard": script(built.program)} | help_files(release)
    return tarball(release, f"outboard-{release.version}-linux-{built.architecture}", tree)


def libraries_tarball(release: Release, built: Built) -> Path:
    # By this mark the program knows that the folder holds no driver of NVIDIA's.
    tree = {".outboard-libraries": File()}
    for name, path in built.libraries.items():
        tree |= {name: script(path), name.removesuffix(".1"): File(mode=0o777, link_to=name)}
    return tarball(release, f"outboard-libraries-{release.version}-linux-{built.architecture}", below("lib", tree))


@contextmanager
def laid_out(tree: Tree) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="outboard-dist-") as folder:
        for name, file in tree.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(file.content)
            path.chmod(file.mode)
        for parent, _, _ in os.walk(folder):
            os.chmod(parent, 0o755)
        yield Path(folder)


def fields(*pairs: tuple[str, object], body: str = "") -> File:
    return File(("".join(f"{name}: {value}\n" for name, value in pairs) + body).encode())


def pack(release: Release, command: list[str | Path]) -> None:
    run_tool(command, os.environ | {"SOURCE_DATE_EPOCH": str(release.time_s)})


def wheel(release: Release, built: Built) -> Path:
    name = f"outboard-{release.version}"
    platforms = [f"{kind}_{built.architecture}" for kind in ("manylinux2014", f"manylinux_{GLIBC.replace('.', '_')}")]
    metadata = fields(
        ("Metadata-Version", "2.4"),
        ("Name", "outboard"),
        ("Version", release.version),
        ("Summary", SUMMARY),
        ("License-Expression", "MIT OR Apache-2.0"),
        *(("License-File", file) for file in release.legal),
        ("Description-Content-Type", "text/plain"),
        body=f"\n{DESCRIPTION}\n",
    )
    tags = (("Tag", f"py3-none-{platform}") for platform in platforms)
    about = {"METADATA": metadata, "WHEEL": fields(("Wheel-Version", "1.0"), ("Root-Is-Purelib", "false"), *tags)}
    tree = below(f"{name}.dist-info", about | below("licenses", release.legal))
    tree |= below(f"{name}.data", {"scripts/outboard": script(built.program)} | below("data", help_files(release)))
    with laid_out(tree) as folder:
        pack(release, [tools() / "wheel", "pack", "--dest-dir", release.folder, folder])
    return release.folder / f"{name}-py3-none-{'.'.join(platforms)}.whl"


def debian_package(release: Release, built: Built) -> Path:
    architecture, sources = DEBIAN_ARCHITECTURES[built.architecture], HERE / "debian"
    tree = below("usr", {"bin/outboard": script(built.program)} | help_files(release, "vendor-completions"))
    tree["usr/share/doc/outboard/copyright"] = File(b"\n\n".join(file.content for file in release.legal.values()))
    tree["usr/lib/systemd/system/outboard.service"] = File((sources / "outboard.service").read_bytes())
    tree["etc/default/outboard"] = File((sources / "default").read_bytes())
    control = fields(
        ("Package", "outboard"),
        ("Version", release.version),
        ("Architecture", architecture),
        ("Maintainer", "The Outboard project"),
        ("Installed-Size", sum(len(file.content) for file in tree.values()) // 1024),
        ("Depends", f"libc6 (>= {GLIBC})"),
        ("Section", "science"),
        ("Priority", "optional"),
        ("Description", "\n ".join([SUMMARY, *DESCRIPTION.splitlines()])),
    )
    scripts = {name: script(sources / name) for name in ("postinst", "prerm", "postrm")}
    tree |= below("DEBIAN", scripts | {"control": control, "conffiles": File(b"/etc/default/outboard\n")})
    path = release.folder / f"outboard_{release.version}_{architecture}.deb"
    with laid_out(tree) as folder:
        # Systems as old as the glibc cannot unpack zstd, which newer ones choose.
        pack(release, ["dpkg-deb", "--root-owner-group", "-Zxz", "--build", folder, path])
    return path


ALL = (program_tarball, libraries_tarball, wheel, debian_package)
