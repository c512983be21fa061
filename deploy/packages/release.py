#!/usr/bin/env python3
"""Makes and checks what a release consists of. docs/releasing.md is the manual."""

import argparse
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

import compiling
import formats
import images
import licences
from compiling import ARCHITECTURES, ROOT, Built
from formats import File, Release
from rig import TARGET_DIR, RigError
from rig.toolkits import conda_forge, run_tool

CHECKSUMS = "SHA256SUMS"
FOLDER = TARGET_DIR / "dist"


def version() -> str:
    return re.findall(r'(?m)^version = "(.*)"', (ROOT / "Cargo.toml").read_text())[0]


def describe(builds: list[Built]) -> Release:
    # The manual and the completions come from a program that this machine can run.
    native = [[str(built.program)] for built in builds if built.architecture == platform.machine()]
    program = native[0] if native else ["cargo", "run", "--quiet", "--locked", "--"]

    def printed(*arguments: str) -> bytes:
        done = subprocess.run([*program, *arguments], cwd=ROOT, stdout=subprocess.PIPE)
        if done.returncode != 0:
            raise RigError(f"`outboard {' '.join(arguments)}` failed")
        return done.stdout

    legal = {name: File((ROOT / name).read_bytes()) for name in ("LICENSE-MIT", "LICENSE-APACHE")}
    return Release(
        version=version(),
        time_s=int(os.environ.get("SOURCE_DATE_EPOCH") or run_tool(["git", "log", "-1", "--format=%ct"], cwd=ROOT)),
        manual=printed("man"),
        completions={shell: printed("completions", shell) for shell in ("bash", "zsh", "fish")},
        legal=legal | {"THIRD-PARTY-NOTICES": File(licences.notices().encode())},
        folder=FOLDER,
    )


def write_installer(url: str) -> Path:
    text = (formats.HERE / "install.sh").read_text()
    text = text.replace("\nversion=\n", f"\nversion={version()}\n").replace("\nurl=\n", f"\nurl={shlex.quote(url)}\n")
    path = FOLDER / "install.sh"
    path.write_text(text)
    path.chmod(0o755)
    return path


def write_checksums(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if file.name != CHECKSUMS)
    lines = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files]
    (folder / CHECKSUMS).write_text("".join(lines))
    return folder / CHECKSUMS


def make(architectures: list[str], url: str) -> None:
    print(licences.check(), flush=True)
    builds = [compiling.build(architecture) for architecture in architectures]
    release = describe(builds)
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.iterdir():
        old.unlink()
    files = [kind(release, built) for built in builds for kind in formats.ALL]
    print(*files, write_installer(url), write_checksums(FOLDER), sep="\n")


def check_workflows() -> None:
    folder = conda_forge("actionlint-1.7.12", ["actionlint=1.7.12", "shellcheck=0.11.0"]) / "bin"
    run_tool([folder / "actionlint", f"-shellcheck={folder}/shellcheck"], cwd=ROOT)
    files = run_tool(["git", "grep", "--files-with-matches", "--extended-regexp", r"^#!.*\b(ba)?sh$"], cwd=ROOT).split()
    scripts = [name for name in files if (ROOT / name).read_text().startswith("#!")]
    run_tool([folder / "shellcheck", *scripts], cwd=ROOT)
    print(f"The workflows pass actionlint, and {len(scripts)} scripts pass shellcheck")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="cargo xtask", description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    dist, image = jobs.add_parser("dist"), jobs.add_parser("images")
    for job in dist, image:
        job.add_argument("--arch", action="append", choices=ARCHITECTURES, help="only this one (default: all)")
    dist.add_argument("--url", default="", help="where the files will be published, for install.sh to fetch them")
    dist.add_argument("--tag", help="fail unless this is the version's tag, such as v1.2.3")
    image.add_argument("--dist", type=Path, default=FOLDER, help="the folder of the packages")
    image.add_argument("--repository", default="outboard", help="they are called NAME/server and NAME/client")
    image.add_argument("--base", help="the image that they start from (default: the Dockerfile's)")
    image.add_argument("--save", action="store_true", help="add them to the packages, as files for `docker load`")
    image.add_argument("--push", action="store_true", help="publish them, with all architectures under the version")
    jobs.add_parser("licences").add_argument("--workspace", type=Path, default=ROOT, help="check another one")
    jobs.add_parser("workflows")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    architectures = [it for it in ARCHITECTURES if it in (getattr(arguments, "arch", None) or ARCHITECTURES)]
    if arguments.job == "dist":
        if arguments.tag and arguments.tag != f"v{version()}":
            raise RigError(f"the tag is {arguments.tag}, and Cargo.toml has version {version()}; correct one of them")
        make(architectures, arguments.url)
    elif arguments.job == "images":
        # Registries take only lower case, and the names of GitHub's repositories need not be.
        repository = arguments.repository.lower()
        for architecture in architectures:
            images.build(arguments.dist, version(), architecture, repository, arguments.base)
            if arguments.save:
                images.save(arguments.dist, version(), architecture, repository)
                write_checksums(arguments.dist)
        if arguments.push:
            images.push(version(), architectures, repository)
    elif arguments.job == "licences":
        print(licences.check(arguments.workspace))
    else:
        check_workflows()


if __name__ == "__main__":
    try:
        main()
    except RigError as error:
        sys.exit(f"release.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
