#!/usr/bin/env python3
"""Runs the README's commands for building and testing, as written, on the last commit.

They run as an ordinary user, in a container that has only Rust, a C and C++ compiler and Python. It shares this
machine's network and certificates, to fetch crates and a CUDA compiler.
"""

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path

from rig import TARGET_DIR, TESTS_DIR, RigError, containers, exit_with
from rig.toolkits import run_tool

PACKAGES = ["gcc", "g++", "libc6-dev", "python3", "python3-pip", "ca-certificates"]
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
USER = os.getuid() or 1000


def commands_of(readme: str) -> list[str]:
    blocks = (block.splitlines() for block in re.findall(r"(?s)```sh\n(.*?)```", readme))
    for lines in blocks:
        if any(line.startswith("cargo xtask test") for line in lines):
            return lines
    raise RigError("the README has no block of commands with `cargo xtask test`")


def main() -> int:
    argparse.ArgumentParser(prog="cargo xtask fresh", description=__doc__).parse_args()
    if obstacle := containers.obstacle():
        raise RigError(f"this machine cannot make the container: {obstacle}")
    image = containers.image("compilers", lambda _: containers.debian_root("compilers", PACKAGES))
    rust = run_tool(["rustc", "--print", "sysroot"]).strip()
    TARGET_DIR.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fresh-", dir=TARGET_DIR) as home:
        run_tool(["git", "clone", "--quiet", "--no-hardlinks", TESTS_DIR.parent, f"{home}/outboard"])
        commands = commands_of(Path(home, "outboard/README.md").read_text())
        flags = ["--init", "--network=host", "--env=PATH=/opt/rust/bin:/usr/bin", f"--env=PIP_CERT={CERTIFICATES}"]
        flags += [f"--volume={it}" for it in (f"{home}:/home/user", f"{rust}:/opt/rust:ro")]
        flags += [f"--volume={CERTIFICATES}:{CERTIFICATES}:ro"]
        with containers.container(image, flags, "exec sleep infinity") as box:
            box.ok(f"echo user:x:{USER}:{USER}::/home/user:/bin/sh >>/etc/passwd; chown -R user /home/user")
            for command in commands:
                print(f"$ {command}", flush=True)
                inside = ["docker", "exec", "--user=user", "--workdir=/home/user/outboard", box.name]
                if subprocess.run([*inside, "sh", "-c", command]).returncode != 0:
                    raise RigError(f"`{command}` failed")
    print(f"The README's {len(commands)} commands passed")
    return 0


if __name__ == "__main__":
    exit_with(main)
