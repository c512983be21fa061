"""Checks the dependencies' licences, and gathers the notices that they require of a binary package."""

import json
import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiling import ARCHITECTURES, ROOT, tools, triple
from rig import RigError

# Each lets a binary be passed on under MIT or Apache-2.0, with no more than a notice.
ALLOWED = {
    *("Apache-2.0", "Apache-2.0 WITH LLVM-exception", "MIT", "MIT-0", "ISC", "BSD-2-Clause", "BSD-3-Clause"),
    *("0BSD", "BSL-1.0", "CC0-1.0", "Unicode-3.0", "Unlicense", "Zlib"),
}
NOTICE_NAME = re.compile(r"(?i)(un)?licen[cs]e|copying|copyright|notice")
TARGETS = [triple(architecture) for architecture in ARCHITECTURES]


@dataclass(frozen=True)
class Crate:
    # With its version, as `cargo tree` spells it.
    name: str
    licence: str
    repository: str | None
    folder: Path

    @staticmethod
    def of(package: dict[str, Any]) -> "Crate":
        name, folder = f"{package['name']} v{package['version']}", Path(package["manifest_path"]).parent
        return Crate(name, package["license"] or "", package["repository"], folder)

    def own_notices(self) -> list[Path]:
        """With those of the C code that it carries."""
        named = (path for path in self.folder.rglob("*") if NOTICE_NAME.match(path.name))
        return sorted(path for path in named if path.is_file() and path.suffix != ".rs")

    def notices(self, others: list["Crate"]) -> list[Path]:
        """A project of several crates may put its licence into only one of them."""
        kin = (
            it for it in others if self.repository and (it.repository, it.licence) == (self.repository, self.licence)
        )
        return self.own_notices() or [path for crate in kin for path in crate.own_notices()]


def is_allowed(expression: str) -> bool:
    """Whether an SPDX expression can be met with allowed licences alone. A malformed one cannot."""
    # Old crates write a choice with a slash.
    words = [word.strip() for word in re.split(r"([()]|\bAND\b|\bOR\b)", expression.replace("/", " OR "))]
    words = [word for word in reversed(words) if word]

    def take(word: str) -> bool:
        return words[-1:] == [word] and bool(words.pop())

    def one() -> bool:
        if take("("):
            return choice() & take(")")
        return bool(words) and words.pop() in ALLOWED

    def both() -> bool:
        met = one()
        return met & both() if take("AND") else met

    def choice() -> bool:
        met = both()
        return met | choice() if take("OR") else met

    return choice() and not words


def cargo(workspace: Path, *arguments: str) -> str:
    done = subprocess.run(["cargo", *arguments, "--locked"], cwd=workspace, text=True, stdout=subprocess.PIPE)
    if done.returncode != 0:
        raise RigError(f"`cargo {arguments[0]}` failed")
    return done.stdout


def crates(workspace: Path, edges: str) -> list[Crate]:
    """The crates from elsewhere that `workspace` reaches on Linux, by the `edges` of `cargo tree`."""
    flags = ["--workspace", "--prefix=none", f"--edges={edges}", *(f"--target={target}" for target in TARGETS)]
    used = {line.split(" (")[0] for line in cargo(workspace, "tree", *flags).splitlines()}
    flags = ["--format-version=1", *(f"--filter-platform={target}" for target in TARGETS)]
    metadata = json.loads(cargo(workspace, "metadata", *flags))
    others = (package for package in metadata["packages"] if package["id"] not in metadata["workspace_members"])
    return [crate for crate in map(Crate.of, others) if crate.name in used]


def shipped(workspace: Path = ROOT) -> list[Crate]:
    return crates(workspace, "normal,no-proc-macro")


def check(workspace: Path = ROOT) -> str:
    every, linked = crates(workspace, "normal,build,dev"), shipped(workspace)
    faults = [f"{it.name} has the licence '{it.licence}'" for it in every if not is_allowed(it.licence)]
    faults += [f"{it.name} has no licence file to ship" for it in linked if not it.notices(linked)]
    if faults:
        raise RigError("\n".join([*faults, "Use another crate, or extend ALLOWED in deploy/packages/licences.py"]))
    return f"The licences of {len(every)} crates are allowed; {len(linked)} of them are linked into the packages"


def notices() -> str:
    """Each distinct text once, under the names of all that carry it."""
    zig = next(tools().parent.glob("lib/python*/site-packages/ziglang"))
    linked = shipped()
    files = [(crate.name, path) for crate in linked for path in crate.notices(linked)]
    files += [("Zig's compiler runtime", zig / "LICENSE"), ("LLVM's libunwind", zig / "lib/libunwind/LICENSE.TXT")]
    files += [("Rust's standard library (The Rust Project Developers)", ROOT / "LICENSE-APACHE")]
    carriers: dict[str, list[str]] = defaultdict(list)
    for name, path in files:
        carriers[path.read_text(errors="replace").strip()].append(name)
    parts = [f"{'=' * 80}\n" + "\n".join(dict.fromkeys(names)) + f"\n\n{text}\n" for text, names in carriers.items()]
    return "\n".join(["Outboard contains the following software, under these terms.\n", *parts])
